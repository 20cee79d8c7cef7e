"""Drawn invoices, whose fields are known, and how well `ask --per document` finds them."""

import argparse
import random
import re
from datetime import date, timedelta
from pathlib import Path

from benchmarks.harness import print_table
from prefill_pool.api import Pool
from tests.support.documents import pdf

FIRMS = ["Amber", "Birch", "Cobalt", "Delta", "Ember", "Fjord", "Granite", "Harbor", "Indigo", "Juniper", "Kestrel"]
TRADES = ["Supplies", "Tools", "Printing", "Logistics", "Electric", "Textiles", "Foods", "Hardware"]
GOODS = ["Bolts", "Paper", "Cables", "Gloves", "Paint", "Hinges", "Labels", "Filters", "Brushes", "Crates", "Lamps"]
QUESTIONS = {
    "vendor": "Who is the vendor?",
    "date": "What is the invoice date?",
    "total": "What is the total?",
    "order": "What is the purchase order number?",
    "iban": "What is the IBAN?",
}
TERMS = [
    "Payment is due within 30 days.",
    "Goods remain our property until they are paid for.",
    "Returns are accepted in their own packaging.",
    "Late payments bear interest of 2% a month.",
    "Damage must be reported on delivery.",
    "Prices include packing and transport.",
]


def line(x, y, size, words):
    return f"BT /F {size} Tf {x} {y} Td ({words}) Tj ET\n"


def invoice(seed):
    """Its pages, and for each field its value and its page. Half of the invoices name an order."""
    chance = random.Random(seed)
    count, size, vendor = 1 + seed % 5, chance.choice([12, 14, 16]), f"{chance.choice(FIRMS)} {chance.choice(TRADES)}"
    day = date(2025, 1, 1) + timedelta(chance.randrange(700))
    day = day.strftime(chance.choice(["%Y-%m-%d", "%d %B %Y", "%m/%d/%Y"]))
    order = f"PO-{chance.randrange(10000, 99999)}" if chance.random() < 0.5 else None
    has_terms = count > 2 and chance.random() < 0.6  # on a last page of their own
    head = [f"Invoice number: {chance.randrange(1000, 9999)}", f"{chance.choice(['Date', 'Invoice date'])}: {day}"]
    head += [f"Bill to: {chance.choice(FIRMS)} Stores", *[f"Purchase order: {order}"] * bool(order)]
    pages, total = [], 0
    for number in range(1, count + 1 - has_terms):
        page, y = "", 720
        if number == 1:
            page = line(60, 730, 24, "INVOICE") + line(
                60, 695, size + 2, chance.choice(["Vendor: ", "From: ", ""]) + vendor
            )
            page, y = page + "".join(line(60, 665 - 24 * at, size, it) for at, it in enumerate(head)), 540
        rows = [("Item", "Qty", "Amount")]
        for good in chance.sample(GOODS, chance.randint(4, 9)):
            total += (cents := chance.randrange(500, 40000))
            rows.append((good, chance.randint(1, 20), f"${cents / 100:.2f}"))
        for row in rows:
            page, y = page + "".join(line(x, y, size, it) for x, it in zip((60, 300, 440), row, strict=True)), y - 26
        if number == count - has_terms:
            page += line(
                300, y - 20, size + 2, f"{chance.choice(['Total', 'Total due', 'Amount due'])}: ${total / 100:.2f}"
            )
        pages.append(page)
    if has_terms:
        terms = (line(60, 680 - 28 * at, size, it) for at, it in enumerate(chance.sample(TERMS, 4)))
        pages.append(line(60, 720, 18, "Terms and conditions") + "".join(terms))
    pages = [page + line(270, 40, 10, f"Page {number} of {count}") for number, page in enumerate(pages, 1)]
    fields = {"vendor": (vendor, 1), "date": (day, 1), "total": (f"{total / 100:.2f}", count - has_terms)}
    return pdf(*pages), fields | {"order": (order, 1 if order else None), "iban": (None, None)}


def has(answer, value):
    """Whether an answer names the value, whatever else it says."""
    return re.sub(r"\W", "", value.lower()) in re.sub(r"\W", "", (answer or "").lower())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the invoices, the answers and the cache; a rerun goes on")
    parser.add_argument("--precision", default="int8")
    args = parser.parse_args()
    (invoices := args.folder / "invoices").mkdir(parents=True, exist_ok=True)
    truths = {}
    for seed in range(20):
        data, truths[f"{seed:02}.pdf"] = invoice(seed)
        (invoices / f"{seed:02}.pdf").write_bytes(data)
    questions = [{"name": name, "text": text} for name, text in QUESTIONS.items()]
    with Pool(in_process=True, precision=args.precision, cache_dir=args.folder / "cache") as pool:
        output = args.folder / "invoices.csv"
        records = pool.table(invoices, questions, per="document", output=output).to_pylist()
        table = []
        for name, text in QUESTIONS.items():
            there = [(it, *truths[it["file"]][name]) for it in records if truths[it["file"]][name][0]]
            absent = [it[name] is None for it in records if not truths[it["file"]][name][0]]
            pages = [f"{invoices / it['file']}#page={page}" for it, _, page in there]
            alone = sum(has(it.answer, value) for it, (_, value, _) in zip(pool.ask(pages, text), there, strict=True))
            right = sum(has(it[name], value) for it, value, _ in there)
            placed = sum(it[f"{name}_page"] == page for it, _, page in there)
            table.append([name, len(there), alone, right, placed, len(absent), sum(absent)])
    print_table(["field", "there", "right page alone", "record", "its page", "absent", "left empty"], table)


if __name__ == "__main__":
    main()
