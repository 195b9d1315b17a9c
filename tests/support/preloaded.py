"""Imported by a fork server. MLX is left out: its threads would not survive a fork."""

import gc

import sklearn.metrics  # noqa: F401
from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401

import macft.api
import macft.backends.torch.model_runner
import macft.report.page

macft.report.page.write_report = lambda *_: None  # It takes longer than the training.
gc.freeze()
