"""Speed-ups as dots on a logarithmic axis."""

import math
from pathlib import Path

_LEFT, _DECADE, _ROW = 290, 160, 30


def write_chart(path: Path, speed_ups: dict[str, float]) -> None:
    bottom = 40 + _ROW * len(speed_ups)
    shapes = ['<text x="12" y="22" font-weight="bold">Speed-up over optimum-intel on the same cores</text>']
    for tick in (1, 3, 10, 30, 100, 300):
        shapes.append(f'<path d="M{_x(tick)} 36V{bottom}" stroke="#ddd"/>')
        shapes.append(f'<text x="{_x(tick)}" y="{bottom + 16}" text-anchor="middle" fill="#666">{tick}x</text>')
    for row, (workload, speed_up) in enumerate(speed_ups.items()):
        y = 55 + _ROW * row
        shapes.append(f'<text x="{_LEFT - 14}" y="{y + 4}" text-anchor="end">{workload}</text>')
        shapes.append(f'<path d="M{_LEFT} {y}H{_x(speed_up)}" stroke="#2563eb" stroke-width="2"/>')
        shapes.append(f'<circle cx="{_x(speed_up)}" cy="{y}" r="5" fill="#2563eb"/>')
        shapes.append(f'<text x="{_x(speed_up) + 10}" y="{y + 4}">{speed_up:.3g}x</text>')
    size, font = f'width="730" height="{bottom + 28}"', 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}><rect {size} fill="#fff"/>'
    path.write_text("\n".join([opening, *shapes, "</svg>\n"]))


def _x(speed_up: float) -> int:
    return round(_LEFT + _DECADE * math.log10(speed_up))
