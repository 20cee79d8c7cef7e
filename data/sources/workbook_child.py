"""A script that writes each visible sheet of a workbook as JSON lines of text, and prints the sheets' titles."""

import contextlib
import json
import resource
import sys
from pathlib import Path

from python_calamine import CalamineError, SheetTypeEnum, SheetVisibleEnum, load_workbook


def _copy_sheets(path: str, folder: str) -> list[str]:
    workbook, wanted = load_workbook(path), (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    titles = [sheet.name for sheet in workbook.sheets_metadata if (sheet.typ, sheet.visible) == wanted]
    for index, title in enumerate(titles):
        sheet = workbook.get_sheet_by_name(title)
        with Path(folder, str(index)).open("w") as copy:
            for number, row in enumerate(sheet.iter_rows() if sheet.start else (), 1):
                if row.count("") < len(row) and any(map(str.strip, cells := list(map(_text, row)))):
                    print(json.dumps([number, cells]), file=copy)
    return titles


def _text(value: object) -> str:
    """A workbook holds every number as a float, of which a spreadsheet shows 15 digits."""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) <= 2**53 else f"{value:.15g}"
    return str(value).upper() if isinstance(value, bool) else str(value)


if __name__ == "__main__":
    with contextlib.suppress(ValueError):  # A lower limit may hold already.
        resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[3]),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        print(json.dumps(_copy_sheets(sys.argv[1], sys.argv[2])))
    except (CalamineError, OSError) as error:
        sys.exit(str(error))
