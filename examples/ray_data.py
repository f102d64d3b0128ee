"""Run a model over a large data set with Ray Data, with one actor for each board.

    python examples/ray_data.py minilm.loom texts/ vectors/ --on emu --on emu

It reads Parquet, and writes each row again with one of the model's outputs beside it. That command
starts Ray on this computer alone. To use several, start Ray on each with the number of its boards,
as in `ray start --address HEAD --resources '{"board": 2}'`, and pass `--cluster auto`. The data
must then be where all of them can reach it.
"""

import argparse
import os
import site
import sys
import tempfile
from collections.abc import Mapping
from contextlib import contextmanager
from pathlib import Path

import matloom


class BoardActor:
    """Ray makes one for each board, and calls it with batches of rows."""

    def __init__(self, bundle, targets, arch, column, output):
        self.net = first_free_board(targets, arch).load(bundle)
        self.column, self.output = column, output

    def __call__(self, batch):
        values = batch[self.column]
        result = self.net(values.tolist() if isinstance(values[0], str) else values)
        return batch | {self.output: result[self.output] if isinstance(result, Mapping) else result}


def first_free_board(targets, arch):
    """A board takes one connection at a time, so the actors of a computer each find their own."""
    for target in targets[:-1]:
        try:
            return matloom.connect(target, arch)
        except matloom.MatloomError:
            continue
    return matloom.connect(targets[-1], arch)


@contextmanager
def local_ray(boards):
    """Start Ray on the loopback, so that it contacts no other computer."""
    with tempfile.TemporaryDirectory() as home:
        # Even with its reports off, Ray asks the metadata services of three clouds where it runs,
        # unless its home folder has a cluster's configuration.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["PYTHONUSERBASE"] = site.getuserbase()
        os.environ["HOME"] = os.environ["USERPROFILE"] = home
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # On Linux too, this keeps Ray to the loopback. It is read when Ray is imported.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray

        # With no TPU, it has nothing to ask Google's metadata service either.
        with ray.init("local", include_dashboard=False, resources={"board": boards, "TPU": 0}):
            yield


def join_cluster(address):
    import ray

    return ray.init(address)


def run(bundle, args):
    import ray

    boards = int(ray.cluster_resources().get("board", 0))
    if not boards:
        sys.exit("The cluster has no board. Start Ray with --resources '{\"board\": 1}'.")
    rows = ray.data.read_parquet(str(args.source.resolve())).map_batches(
        BoardActor,
        fn_constructor_args=(bundle, args.on, args.arch, args.column, args.output),
        batch_size=args.batch,
        compute=ray.data.ActorPoolStrategy(size=boards),
        resources={"board": 1},
        num_cpus=0,  # An actor mostly waits for its board.
    )
    rows.write_parquet(str(args.destination.resolve()), mode="error")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", help="a file that `matloom export` wrote")
    parser.add_argument("source", type=Path, help="a Parquet file, or a folder of them")
    parser.add_argument("destination", type=Path, help="a new folder for the results")
    parser.add_argument("--on", action="append", required=True, help="each board of a computer")
    parser.add_argument("--arch", help="the core (default: ulx3s-85f, or the board's own)")
    parser.add_argument("--column", default="text", help="the input: texts, or arrays")
    parser.add_argument("--output", default="sentence_embedding", help="the output to keep")
    parser.add_argument("--batch", type=int, default=256, help="rows to a call")
    parser.add_argument("--cluster", metavar="ADDRESS", help="a Ray cluster that is running")
    args = parser.parse_args()

    bundle = matloom.load(args.bundle)
    with join_cluster(args.cluster) if args.cluster else local_ray(len(args.on)):
        run(bundle, args)


if __name__ == "__main__":
    try:
        main()
    except (matloom.MatloomError, OSError) as error:
        sys.exit(str(error))
