"""Models of sentence-transformers through the commands, against that library.

`pytest --slow -s tests/cli/test_pretrained_folders.py` prints the figures.
"""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.test_pretrained import CALIBRATION, sentences

pytestmark = pytest.mark.slow

#: Each is answered by the sentence of `CALIBRATION` in the same place.
CALIBRATION_QUERIES = [
    "When does the train leave?",
    "what ate the tomatoes",
    "colour of the sky",
    "How much did interest rates rise?",
]
QUERIES = ["How many people live in Lisbon?", "how long to boil an egg", "Who wrote Middlemarch?"]
PASSAGES = [
    "About 550,000 people live in Lisbon, and nearly three million in the region around it.",
    "Lisbon is built on seven hills, and is known for its yellow trams.",
    "Boil an egg for six minutes if you like the yolk soft, or ten if you like it hard.",
    "Hens lay fewer eggs in winter.",
    "Middlemarch is a novel by George Eliot, the pen name of Mary Ann Evans.",
    "The novel follows a doctor and a young widow in an English town of the 1830s.",
]
#: For each query, passages on its subject, as a search would pass them to a reranker.
FOUND = [
    [
        *PASSAGES[0:2],
        "Porto, the second city of Portugal, has some 230,000 inhabitants.",
        "Lisbon's population has fallen since 1980, as families moved to the suburbs.",
        "Many people who work in Lisbon live across the river, in Almada.",
        "Portugal has a little over ten million people.",
    ],
    [
        *PASSAGES[2:4],
        "Lower the eggs into boiling water, and cool them under the tap afterwards.",
        "A boiled egg keeps for a week in the refrigerator.",
        "New potatoes need about twenty minutes in boiling water.",
        "A poached egg is ready in three minutes.",
    ],
    [
        *PASSAGES[4:6],
        "Middlemarch came out in eight parts, in 1871 and 1872.",
        "George Eliot also wrote Silas Marner and The Mill on the Floss.",
        "Virginia Woolf wrote that Middlemarch was a book for grown-up people.",
        "Jane Austen wrote Emma and Persuasion.",
    ],
]


def export_and_run(cli, folder, name, calibration, lines, *flags):
    """Return the first output of a model for some lines of text."""
    typical, inputs = folder / "typical.txt", folder / "inputs.txt"
    typical.write_text("\n".join(calibration))
    inputs.write_text("\n".join(lines))
    bundle, results = folder / "model.loom", folder / "results.npy"
    status, _, err = cli("export", f"hf:{name}", "--calibrate", typical, "-o", bundle, *flags)
    assert status == 0 and "warning" not in err
    status, _, err = cli("run", bundle, inputs, "-o", results, "--arch", "ecpix5-85f")
    assert (status, err) == (0, "")
    return np.load(results)


def test_minilm_gives_the_librarys_embeddings(cli, tmp_path, capsys):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", sentences(50)
    flags = "--outputs", "sentence_embedding"
    ours = export_and_run(cli, tmp_path, name, CALIBRATION, texts, *flags)
    theirs = SentenceTransformer(name, device="cpu").encode(texts)
    assert ours.shape == theirs.shape == (50, 384)
    lengths = np.linalg.norm(ours, axis=1)
    np.testing.assert_allclose(lengths, 1, atol=0.002)
    cosines = (ours * theirs).sum(axis=1) / lengths
    with capsys.disabled():
        print(f"\nworst cosine of {len(cosines)}: {cosines.min():.5f}")
    assert cosines.min() >= 0.998


def scores(cli, folder, pairs, *flags):
    """Return our scores and the library's, in a row for each query."""
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    typical = [f"{query}\t{text}" for query in CALIBRATION_QUERIES for text in CALIBRATION[:4]]
    ours = export_and_run(cli, folder, name, typical, map("\t".join, pairs), *flags)
    theirs = CrossEncoder(name, device="cpu").predict(pairs)
    return ours.reshape(len(QUERIES), -1), theirs.reshape(len(QUERIES), -1)


TOO_CLOSE = pytest.mark.xfail(
    strict=True,
    reason="Two unrelated passages score 0.001 apart, and a step of the 16-bit score is 0.0007.",
)


@pytest.mark.parametrize(
    ("flags", "tie"), [([], 0.005), pytest.param(["--wide-weights"], 0, marks=TOO_CLOSE)]
)
def test_a_cross_encoder_ranks_pairs_as_the_library_does(cli, tmp_path, capsys, flags, tie):
    """Unrelated passages all score near -11. Narrow weights may swap two that are within `tie`."""
    pairs = [(query, passage) for query in QUERIES for passage in PASSAGES]
    ours, theirs = scores(cli, tmp_path, pairs, *flags)
    with capsys.disabled():
        print(f"\nlargest error of {ours.size} scores: {np.abs(ours - theirs).max():.3f}")
    np.testing.assert_allclose(ours, theirs, atol=0.1)
    our_leads, their_leads = (row[:, :, None] - row[:, None, :] for row in (ours, theirs))
    assert (our_leads[their_leads > tie] > 0).all()


def test_a_cross_encoder_reranks_what_a_search_found_in_the_librarys_order(cli, tmp_path):
    pairs = [(query, text) for query, found in zip(QUERIES, FOUND, strict=True) for text in found]
    ours, theirs = scores(cli, tmp_path, pairs)
    np.testing.assert_array_equal(ours.argsort(), theirs.argsort())
