"""What each request gets from the Python interface, alone on a core."""

import warnings

import numpy as np

import matloom
from matloom.data.description import Description


def said(text):
    return [{"role": "user", "content": text}]


class Alone:
    def __init__(self, bundles):
        self.nets = {name: matloom.connect("emu").load(each) for name, each in bundles.items()}
        self.tokenizers = {
            name: Description.from_metadata(each.metadata).tokenizer
            for name, each in bundles.items()
        }

    def outputs(self, name, sample):
        tokenizer = self.tokenizers[name]
        return self.nets[name](**tokenizer.pad(tokenizer.rows([sample])))

    def embedding(self, text):
        vectors = self.outputs("encoder", text)["last_hidden_state"][0]
        return vectors.mean(axis=0, dtype=np.float64).astype(np.float32).tolist()

    def text(self, prompt, tokens, **options):
        with warnings.catch_warnings(action="ignore"):  # of a bare prompt for a chat model
            return "".join(matloom.generate(self.nets["chatter"], prompt, tokens, **options))
