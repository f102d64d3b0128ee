"""A real model of timm gives the label and the probability of transformers' pipeline."""

import json

import pytest

from tests import with_timm
from tests.test_pretrained_files import save_photos

SCRIPT = """
import json, sys
import matloom, transformers

name, folder, bundle, photo = "timm/resnet18.a1_in1k", *sys.argv[1:]
matloom.export_model(f"hf:{name}", folder).save(bundle)
print(json.dumps(transformers.pipeline("image-classification", name)(photo, top_k=2)))
"""


@pytest.mark.slow
def test_a_classifier_keeps_its_head_its_labels_and_its_preprocessing(cli, tmp_path):
    photo, bundle = save_photos(tmp_path / "photos")[0], tmp_path / "m.loom"
    printed = with_timm.python("-c", SCRIPT, tmp_path / "photos", bundle, photo)
    wanted = json.loads(printed.splitlines()[-1])
    [found] = cli("run", bundle, photo, "--top", 2, "--json").json["top"]
    assert found == [each | {"score": pytest.approx(each["score"], abs=0.02)} for each in wanted]
