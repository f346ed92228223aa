"""Each function and command through each interface, beside its floor: the bare kernel plus bare I/O.

    python -m benchmarks.interfaces [--jobs WORD ...] [--inputs WORD ...]

Commands run in this process, so that their start-up, which `benchmarks.startup` times, does not hide the rest.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from dask.system import CPU_COUNT
from distributed import Client

import fmdscale as fs
from benchmarks.common import seconds, show
from benchmarks.floors import CAMERA, NOISE, SIZES, Input, on_all_cores
from fmdscale.cli import main
from fmdscale.io.storage.location import Location
from fmdscale.kernels import clipping
from fmdscale.kernels.estimators.likelihood import log_likelihood
from fmdscale.kernels.methods.ksvd import learn_dictionary
from fmdscale.kernels.methods.patches import sample_patches
from fmdscale.kernels.noise import vst
from fmdscale.kernels.simulation.detector import Detector
from fmdscale.kernels.simulation.scenes import draw_scene
from fmdscale.nets.sampler import Scene
from fmdscale.nets.settings import choose_settings
from fmdscale.nets.training import Trainer, TrainingData
from fmdscale.ops.checking import check_frame
from fmdscale.schema import is_image
from fmdscale.studies.report.measuring import MOST_CAPTURES
from fmdscale.training.run_folder import RunFolder
from tests.services import Cluster

PAIR = NOISE[:2]
STEPS = 500


class Job(NamedTuple):
    kernel: float  # seconds
    function: Callable | None = None  # of the images
    command: str = ""
    io: float = 0.0  # seconds, beside reading the source
    target: str = "out.zarr"
    reads: bool = True


def _simulating(data):
    detector, rng = Detector(2, 3, 100, 0, "uint16"), np.random.default_rng
    scenes = on_all_cores(lambda _: draw_scene("mitochondria", data.shape, rng(0)), data.stacks)
    return scenes + data.each_frame(lambda _: detector.capture((data.truth - 100) / 2, rng(0)))


def _camera_file(data):
    fs.save_camera(fs.simulate_camera(data.shape), path := data.folder / "camera.tif")
    return path


def _learning(data):
    clean = vst.anscombe(data.truth, NOISE)
    patches = sample_patches(clean, 200_000, np.random.default_rng(0))
    frames = data.denoising * len(data.stacks) / len(data.frames)
    return data.calibrating + frames + seconds(lambda: learn_dictionary(patches, 20), 1)


def _training(data):
    """Steps on a batch that is ready."""
    settings, block = choose_settings("fmdnet", "default", False), Scene(lambda: data.frames[:8], NOISE, 1)
    trainer = Trainer(
        settings,
        TrainingData([block], [], None, None),
        RunFolder(Location.of(data.folder / "bare run")),
        torch.device("cpu"),
    )
    batch = trainer.sampler.batch(0, range(settings.batch))
    return data.calibrating + data.registering + STEPS * seconds(lambda: trainer.train_on(batch, 0), 20)


def jobs(data):
    """By name, a function that makes each job. Making one times its floor."""
    truth, out = data.truth, data.folder / "out"
    mirror = "out" if data.is_files else "out.zarr"

    def images(kernel, function, command=""):
        return Job(kernel, function, command, data.writing(np.float32, data.is_files), mirror)

    def denoising(method, **camera):
        command = f"denoise {{source}} {{target}} --method {method}" + "".join(
            f" --camera {at}" for at in camera.values()
        )
        return images(data.with_neighbours(method), partial(fs.denoise, method=method, **camera), command)

    def copy(command, target):
        return Job(0, None, command, data.writing(np.uint16, target != "out.zarr"), target)

    def simulated(_):
        count, fovs = len(data.frames) // len(data.stacks), len(data.stacks)
        return fs.simulate("mitochondria", fovs=fovs, captures=count, shape=data.shape, **CAMERA).raw

    found = {
        "denoise": lambda: denoising("fmdnet"),
        "denoise, bm4d": lambda: denoising("bm4d"),
        "denoise, bm3d": lambda: images(
            data.denoising, partial(fs.denoise, method="bm3d"), "denoise {source} {target} --method bm3d"
        ),
        "denoise, camera maps": lambda: denoising("fmdnet", camera=_camera_file(data)),
        "anscombe": lambda: images(data.each_frame(lambda f: vst.anscombe(f, NOISE)), lambda x: fs.anscombe(x, PAIR)),
        "inverse_anscombe": lambda: images(
            data.each_frame(lambda f: vst.inverse_anscombe(f, NOISE)), lambda x: fs.inverse_anscombe(x, PAIR)
        ),
        "estimate_noise": lambda: Job(data.calibrating, fs.estimate_noise),
        "survey, noise": lambda: Job(data.surveying, fs.survey, "noise {source}"),
        "clipping": lambda: Job(data.each_frame(clipping.clipped_share), fs.clipping),
        "psnr": lambda: Job(data.scoring("psnr"), lambda x: fs.psnr(x, truth, data_range=255)),
        "ssim": lambda: Job(data.scoring("ssim"), lambda x: fs.ssim(x, truth, data_range=255)),
        "check_denoised": lambda: Job(
            data.each_frame(lambda f: check_frame(f, truth, *NOISE)), lambda x: fs.check_denoised(x, truth, PAIR)
        ),
        "log_likelihood": lambda: Job(
            data.each_frame(lambda f: log_likelihood(f, truth, NOISE._replace(offset=95.5))),
            lambda x: fs.log_likelihood(x, truth, PAIR),
        ),
        "report": lambda: Job(
            data.calibrating + (data.surveying - data.calibrating) * min(MOST_CAPTURES / data.captures, 1),
            lambda x: fs.report(x, out.with_suffix(".html")),
            "report {source} -o {target}",
            target="out.html",
        ),
        "simulate": lambda: Job(_simulating(data), simulated, io=data.writing(np.uint16, False), reads=False),
        "save, ingest": lambda: copy("ingest {source} {target}" * data.is_files, "out.zarr")._replace(
            function=lambda x: x.copy(deep=False)
        ),
        "export .ome.tif": lambda: copy("export {source} {target}", "out" if data.is_files else "out.ome.tif"),
        "export .ome.zarr": lambda: copy("export {source} {target}", "out.zarr")._replace(target="out.ome.zarr"),
        "info": lambda: Job(0, None, "info {source}"),
    }
    if not data.is_files:
        found["verify"] = lambda: Job(0, None, "verify {source}")
    if len(data.stacks) > 1:  # their work hardly depends on the input, so one is enough
        found["learn_prior"] = lambda: Job(
            _learning(data), lambda x: fs.learn_prior(x, "ksvd-global", out), target="out"
        )
        found["train"] = lambda: Job(
            _training(data),
            lambda x: fs.train(x, out, steps=STEPS, device="cpu"),
            f"train {{source}} {{target}} --steps {STEPS} --device cpu",
            target="out",
        )
    if data.captures > 4:
        found |= {
            "average": lambda: images(data.means_of_four, lambda x: fs.average(x, 4)),
            # The command also measures drift, to say whether it blurs the mean.
            "average, with its drift check": lambda: images(
                data.means_of_four + data.registering, None, "average {source} {target} -n 4"
            ),
            "ground_truth": lambda: Job(data.summing, fs.ground_truth),
            "drift": lambda: Job(data.registering, fs.drift),
            "benchmark": lambda: Job(
                sum([data.denoising, 2 * data.calibrating, data.summing, data.registering])
                + sum(map(data.scoring, ["psnr", "ssim"])),
                lambda x: fs.benchmark(x, ["bm3d"], levels=[1], protocol="stack", fov=None),
                "benchmark {source} --methods bm3d --levels 1 --protocol stack --fov all --checkpoint {target}",
                target="out.jsonl",
            ),
        }
    return found


def best_time(action, target):
    """The better of two runs after the first, without clearing the target."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            action()
        times.append(time.perf_counter() - start)
        shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
    return min(times[1:])


def time_job(job, data, address):
    """By interface: seconds, and the floor."""
    target, floor = data.folder / job.target, job.kernel + job.io + job.reads * data.reading
    command = [word.format(source=data.source, target=target) for word in job.command.split()]

    def computed(result):
        return result.compute() if hasattr(result, "compute") else result

    def lazy():
        result = job.function(fs.open_archive(data.source).raw if job.reads else None)
        return fs.save(result, target) if is_image(getattr(result, "dims", ())) else computed(result)

    found = {}
    if job.function:
        found["numpy"] = best_time(lambda: computed(job.function(data.array)), target), job.kernel
        found["lazy"] = best_time(lazy, target), floor
    if command:
        found["command"] = best_time(lambda: main(command), target), floor
    with Client(address):
        found["cluster"] = best_time(lazy if job.function else lambda: main(command), target), floor
    return {interface: pair for interface, pair in found.items() if pair[1]}


def _chosen(names, words):
    return [name for name in names if any(word in name for word in words)]


def run(job_words, input_words):
    rows = []
    with tempfile.TemporaryDirectory() as home, Cluster(home) as cluster:
        for _ in range(CPU_COUNT):
            cluster.add_worker()
        for case in _chosen(SIZES, input_words):
            with tempfile.TemporaryDirectory() as folder:
                makers = jobs(data := Input(case, Path(folder)))
                for name in _chosen(makers, job_words):
                    row = {"input": case, "job": name} | dict.fromkeys(["numpy", "lazy", "command", "cluster"], "")
                    for interface, (taken, floor) in time_job(makers[name](), data, cluster.address).items():
                        row[interface] = f"{taken:.2f}, {taken / floor:.2f}x" + " !" * (taken > max(1, 1.5 * floor))
                    rows.append(row)
    show(f"Seconds on {CPU_COUNT} cores, and the ratio to the floor. ! marks over a second and over 1.5x", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[""])
    parser.add_argument("--inputs", nargs="+", default=[""])
    options = parser.parse_args()
    run(options.jobs, options.inputs)
