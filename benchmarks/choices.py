"""How well "Other" works: eight kinds of photo as the choices, on their photos and on as many that fit none."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.labelled import label, shuffled
from prefill_pool.api import Pool

CHOICES = ["Horse", "Elephant", "Butterfly", "Banana", "Train", "Bicycle", "Laptop", "Piano"]
WORDINGS = ["What is this?", "What is shown in the photo?"]


def literally(pool, photo, question):
    """As `structured_outputs.choice` answers, which compares the choices as they are spelled."""
    content = [{"type": "image_url", "image_url": {"url": str(photo)}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "structured_outputs": {"choice": [*CHOICES, "Other"]}}
    best = max(pool.answer(body)["choices"][0]["choice_logprobs"], key=lambda score: score["prob"])
    return best["choice"], best["prob"]


def report(title, answers, truths):
    is_right = np.array([answer == truth for (answer, _), truth in zip(answers, truths, strict=True)])
    is_sure, fits = np.array([probability > 0.9 for _, probability in answers]), np.array(truths) != "Other"
    cells = f"{is_right[fits].sum()} of {fits.sum()}", f"{is_right[~fits].sum()} of {(~fits).sum()}"
    print(f"| {title} | {' | '.join(cells)} | {(is_sure & ~is_right).mean():.1%} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of photos named as benchmarks/labelled.py says")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    args = parser.parse_args()
    truth_of = {photo: label(photo).title() for photo in shuffled(args.folder, seed=2)}
    photos = [photo for photo, truth in truth_of.items() if truth in CHOICES]
    photos += [photo for photo, truth in truth_of.items() if truth not in CHOICES][-len(photos) :]
    truths = [truth_of[photo] if truth_of[photo] in CHOICES else "Other" for photo in photos]
    print("| question | way | right where a choice fits | Other where none does | wrong and above 0.9 |")
    with Pool(model=args.model, detail="low", in_process=True) as pool, ThreadPoolExecutor(16) as threads:
        for question in WORDINGS:
            literal = threads.map(literally, [pool] * len(photos), photos, [question] * len(photos))
            report(f"{question} | literal", list(literal), truths)
            rows = pool.ask(photos, question, choices=[*CHOICES, "Other"])
            report(f"{question} | `ask`", [(row.answer, row.probability) for row in rows], truths)
        lower, title = (
            [(row.answer.lower(), row.probability) for row in pool.ask(photos, "Is it an animal?", choices=choices)]
            for choices in (["yes", "no"], ["Yes", "No"])
        )
    same = sum(a[0] == b[0] for a, b in zip(lower, title, strict=True))
    largest = max(abs(a[1] - b[1]) for a, b in zip(lower, title, strict=True))
    print(f"yes,no and Yes,No: {same} of {len(photos)} answers equal, and probabilities within {largest:.1g}")


if __name__ == "__main__":
    main()
