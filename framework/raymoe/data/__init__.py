"""From files, or a user's dataset, to batches.

On the driver: files -> sources -> text and records -> tokenizing -> cache. `prepare` runs these, and gives a `Corpus`.
On a worker: token_dataset or own_dataset -> sampler, which gives a `Batch`.
"""

from raymoe.data.corpus import Corpus
from raymoe.data.prepare import Stored, prepare_corpus
from raymoe.data.sampler import Batch, Sampler, make_sampler, training_order, validation_order
from raymoe.data.tokenizing import Tokenize, tokenize_here

__all__ = [
    "Batch",
    "Corpus",
    "Sampler",
    "Stored",
    "Tokenize",
    "make_sampler",
    "prepare_corpus",
    "tokenize_here",
    "training_order",
    "validation_order",
]
