"""From files to batches: sources -> documents -> chunks of tokens -> cache -> corpus -> rows, taken in an order."""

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
