"""A dataset of your own: sums, written in bytes, of which only the answers are learned.

launch train data.dataset._target_=examples.own_dataset.Sums data.dataset.below=50 data.tokenizer=bytes
"""

import random

from torch.utils.data import Dataset


class Sums(Dataset):
    def __init__(self, below: int = 100) -> None:
        self.below = below

    def __len__(self) -> int:
        return self.below**2

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        a, b = divmod(index, self.below)
        plus = random.choice(["+", " + ", " plus "])  # seeded for each row, so any layout draws the same
        question, answer = list(f"{a}{plus}{b}=".encode()), list(f"{a + b}\n".encode())
        return {"input_ids": question + answer, "labels": [-100] * len(question) + answer}
