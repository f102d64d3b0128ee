"""Tiny random models, each exported once, and a server that has the quick ones."""

import numpy as np
import pytest

import matloom
from tests.export.sources import folders
from tests.serve.references import Alone
from tests.serve.servers import serving

TEMPLATE = (
    "{% for message in messages %}{{ cls_token }} {{ message.role[0] }} : {{ message.content }} "
    "{% endfor %}{{ cls_token }} a :"
)


def exported(folder, name, kind, pairs=False, generation=None, **settings):
    folders.save(folder / name, kind, **settings)
    if kind.endswith("ForCausalLM"):
        (folder / name / "chat_template.jinja").write_text(TEMPLATE)
    if generation:
        folders.edit(folder / name / "generation_config.json", **generation)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(folders.WORDS[5:31], 2 + n % 12)) for n in range(24)]
    calibration = folder / f"{name}.tsv"
    lines = ["query\tpassage", *(f"{x[:3]}\t{x}" for x in texts)] if pairs else ["text", *texts]
    calibration.write_text("\n".join(lines))
    matloom.export_model(f"hf:{folder / name}", calibration).save(folder / f"{name}.loom")
    return folder / f"{name}.loom"


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def encoder_file(models):
    return exported(models, "encoder", "BertModel")


@pytest.fixture(scope="session")
def ranker_file(models):
    return exported(models, "ranker", "BertForSequenceClassification", pairs=True, num_labels=1)


@pytest.fixture(scope="session")
def chatter_file(models):
    sizes = {"max_position_embeddings": 64, "eos_token_id": None}
    return exported(models, "chatter", "LlamaForCausalLM", **sizes)


@pytest.fixture(scope="session")
def bundles(encoder_file, chatter_file):
    return {file.stem: matloom.load(file) for file in (encoder_file, chatter_file)}


@pytest.fixture(scope="session")
def alone(bundles):
    """The answers that requests get with no server."""
    return Alone(bundles)


@pytest.fixture(scope="module")
def client(bundles):
    with serving(bundles) as client:
        yield client
