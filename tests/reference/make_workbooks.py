#!/usr/bin/env python3
"""Write the small workbooks that the tests read, with openpyxl and XlsxWriter.

make_workbooks.py OUT
"""

import sys
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import openpyxl
import xlsxwriter

HEADER = ["prompt", "completion"]
# Each is a value and its number format.
FORMATTED = [
    (42, "General"),
    (0.1 + 0.2, "General"),
    (4006381333931, "General"),
    (1.5, "0.00"),
    (0.15, "0%"),
    (123, "00000"),
    (-1234.5, "#,##0.00"),
    (19.9, "_-[$€-2]\\ * #,##0.00_-"),
    (7, "@"),
    (True, "General"),
    (date(2024, 3, 5), "mm-dd-yy"),
    (date(2024, 3, 5), "dd/mm/yyyy"),
    (datetime(2024, 3, 5, 14, 30), "d mmm yyyy h:mm AM/PM"),
    (time(9, 5), "h:mm"),
    (timedelta(hours=36), "[h]:mm:ss"),
]


def workbook(sheets: dict[str, list[list[Any]]]) -> openpyxl.Workbook:
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def write_formats(out: Path) -> None:
    book = workbook({"Rows": [HEADER] + [[code, value] for value, code in FORMATTED]})
    for row, (_, code) in enumerate(FORMATTED, 2):
        book["Rows"].cell(row, 2).number_format = code
    book.save(out / "formats.xlsx")


def write_report(out: Path) -> None:
    """A table as people lay one out: after a cover, below a title, away from A1, and beside a hidden draft."""
    table = [
        ["Our answers"],
        [],
        [None, "Question", "Answer", "Score"],
        [None, "Open today?", "Until six.", "#DIV/0!"],
        [],
        [None, "Card?", "Yes.\nAny card.", 1, None, "check this"],
        [None, "Cheque?", None, 2],
    ]
    book = workbook({"Cover": [["Made in March"]], "Rows": table, "Draft": [HEADER, ["a", "b"]], "Blank": [HEADER]})
    book["Rows"].merge_cells("A1:D1")
    book["Rows"].merge_cells("C6:C7")
    book["Rows"]["XFD1048576"] = "stray"
    book["Draft"].sheet_state = "hidden"
    book.save(out / "report.xlsx")


def write_formulas(out: Path) -> None:
    """XlsxWriter stores the value that it is given for a formula, as Excel does, and with "" stores none."""
    with xlsxwriter.Workbook(out / "formulas.xlsx", {"date_1904": True}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, HEADER)
        dates = book.add_format({"num_format": "yyyy-mm-dd"})
        formulas = [
            ("=1+2", None, 3),
            ('="a"&"b"', None, "ab"),
            ("=1", dates, 1),
            ("=NA()", None, "#N/A"),
            ("=1", None, ""),
        ]
        for row, formula in enumerate(formulas, 1):
            sheet.write(row, 0, "Well?")
            sheet.write_formula(row, 1, *formula)


def main() -> None:
    out = Path(sys.argv[1])
    out.mkdir(exist_ok=True)
    write_formats(out)
    write_report(out)
    write_formulas(out)
    workbook({"train": [HEADER, ["a", "b"], ["c", "d"]], "test": [HEADER, ["e", "f"]]}).save(out / "sheets.xlsx")


if __name__ == "__main__":
    main()
