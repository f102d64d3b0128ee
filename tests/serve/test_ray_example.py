"""examples/ray_data.py, on a Ray that it starts on the loopback."""

import os
import subprocess
import sys
import tempfile

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
def test_two_actors_give_the_results_of_one_device(encoder_file, alone, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [" ".join("abcdefghijklmnopqrstuvwxyz"[n % 19 :][: 1 + n % 7]) for n in range(128)]
    (tmp_path / "texts").mkdir()
    for start in range(0, len(texts), 16):
        table = pa.table({"row": range(start, start + 16), "text": texts[start : start + 16]})
        pq.write_table(table, tmp_path / "texts" / f"{start}.parquet")

    words = [ROOT / "examples/ray_data.py", encoder_file, tmp_path / "texts", tmp_path / "results"]
    words += ["--on", "emu", "--on", "emu", "--output", "pooler_output", "--batch", "16"]
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as sockets:
        environment = os.environ | {"RAY_TMPDIR": sockets}
        subprocess.run([sys.executable, *words], env=environment, check=True, timeout=900)

    found = pq.read_table(tmp_path / "results").sort_by("row").to_pydict()
    assert found["text"] == texts
    assert found["pooler_output"] == alone.nets["encoder"](texts)["pooler_output"].tolist()
