"""From files, or a user's dataset, to batches.

On the driver: files -> sources -> text and records -> tokenizing -> cache. `prepare` runs these, and gives a `Corpus`.
A record that is a conversation goes through conversations and chat_template first.
On a worker: token_dataset and packing, or own_dataset -> sampler, which gives a `Batch`.
"""

from raymoe.data.corpus import Corpus
from raymoe.data.prepare import Stored, prepare_corpus
from raymoe.data.sampler import Batch, Sampler, make_sampler, set_samplers, training_order, validation_order
from raymoe.data.tokenizing import Tokenize, tokenize_here

__all__ = [
    "Batch",
    "Corpus",
    "Sampler",
    "Stored",
    "Tokenize",
    "make_sampler",
    "prepare_corpus",
    "set_samplers",
    "tokenize_here",
    "training_order",
    "validation_order",
]
