"""Excel workbooks with no more in them than a reader needs."""

from xml.sax.saxutils import escape

from tests.support.archive_bytes import zip_bytes

_RELATION = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def xlsx_bytes(sheets, hidden=()):
    """Each sheet, by its title, is a list of rows, or a dict of cells by their addresses."""
    states = {title: "hidden" if title in hidden else "visible" for title in sheets}
    titles = "".join(
        f'<sheet name="{title}" sheetId="{number}" r:id="r{number}" state="{states[title]}"/>'
        for number, title in enumerate(sheets, 1)
    )
    members = {f"xl/{number}.xml": _sheet(cells) for number, cells in enumerate(sheets.values(), 1)}
    parts = {f"r{number}": ("worksheet", f"{number}.xml") for number in range(1, len(sheets) + 1)}
    members["xl/workbook.xml"] = f'<workbook xmlns:r="{_RELATION}"><sheets>{titles}</sheets></workbook>'
    members["xl/_rels/workbook.xml.rels"] = _relations(parts)
    return zip_bytes(members | {"_rels/.rels": _relations({"r1": ("officeDocument", "xl/workbook.xml")})})


def _relations(parts):
    tags = (f'<Relationship Id="{id}" Type="{_RELATION}/{kind}" Target="{to}"/>' for id, (kind, to) in parts.items())
    return f"<Relationships>{''.join(tags)}</Relationships>"


def _sheet(cells):
    if not isinstance(cells, dict):
        rows = enumerate(cells, 1)
        cells = {f"{letter}{number}": cell for number, row in rows for letter, cell in zip("ABCDEF", row, strict=False)}
    tags = "".join(f"<row>{_cell(address, cell)}</row>" for address, cell in cells.items() if cell is not None)
    return f"<worksheet><sheetData>{tags}</sheetData></worksheet>"


def _cell(address, value):
    if isinstance(value, str):
        return f'<c r="{address}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'
    return f'<c r="{address}" t="{"b" if isinstance(value, bool) else "n"}"><v>{value + 0}</v></c>'
