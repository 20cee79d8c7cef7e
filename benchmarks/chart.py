"""Speed-ups as bars, one for each workload and peer."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

_LEFT, _WIDTH, _BAR, _GAP = 290, 380, 16, 14
_COLOURS = ("#2563eb", "#d97706", "#059669")


def write_chart(path: Path, peers: Sequence[str], speed_ups: Mapping[str, Mapping[str, float]]) -> None:
    """`speed_ups` is by workload, and then by peer."""
    most = math.ceil(max(speed_up for by_peer in speed_ups.values() for speed_up in by_peer.values()))
    colours, unit = dict(zip(peers, _COLOURS, strict=True)), _WIDTH // most
    shapes, y = ['<text x="12" y="22" font-weight="bold">Speed-up on the same cores, against</text>'], 44
    for place, peer in enumerate(peers):
        shapes.append(f'<text x="{_LEFT + 110 * place}" y="22" font-weight="bold" fill="{colours[peer]}">{peer}</text>')
    for workload, by_peer in speed_ups.items():
        shapes.append(
            f'<text x="{_LEFT - 10}" y="{y + _BAR * len(by_peer) // 2 + 4}" text-anchor="end">{workload}</text>'
        )
        for peer, speed_up in by_peer.items():
            length = round(unit * speed_up)
            shapes.append(f'<rect x="{_LEFT}" y="{y}" width="{length}" height="{_BAR - 2}" fill="{colours[peer]}"/>')
            shapes.append(f'<text x="{_LEFT + length + 6}" y="{y + 12}">{speed_up:.2f}x</text>')
            y += _BAR
        y += _GAP
    level = f'<path d="M{_LEFT + unit} 36V{y - 6}" stroke="#999" stroke-dasharray="3"/>'
    shapes.append(f'<text x="{_LEFT + unit}" y="{y + 8}" text-anchor="middle" fill="#666">as fast</text>')
    size, font = f'width="730" height="{y + 20}"', 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}><rect {size} fill="#fff"/>'
    path.write_text("\n".join([opening, level, *shapes, "</svg>\n"]))
