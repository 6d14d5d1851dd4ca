"""From files to batches: sources -> documents -> chunks of tokens -> cache -> corpus -> rows, taken in an order."""

from raymoe.data.chunks import Spread, tokenize_here
from raymoe.data.corpus import Corpus
from raymoe.data.order import training_order, validation_order
from raymoe.data.prepare import Stored, prepare_corpus
from raymoe.data.rows import Batch, Rows

__all__ = [
    "Batch",
    "Corpus",
    "Rows",
    "Spread",
    "Stored",
    "prepare_corpus",
    "tokenize_here",
    "training_order",
    "validation_order",
]
