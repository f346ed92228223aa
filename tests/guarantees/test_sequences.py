"""Random sequences of what happens in a lab, held against a plain model of which frames must exist.

``make guarantees`` tries 2,000 new sequences. A failure prints the shortest one that shows it, as Python.
"""

import itertools
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import fmdscale as fs
from tests.guarantees.places import Disk, files_in
from tests.guarantees.recordings import LONG_AGO, flip_bit, record
from tests.guarantees.targets import KINDS, Target

# Movies with and without a number in their names, and single frames, which together are one stack.
NAMES = ["wt/ctrl.tif", "wt/drug.tif", "wt/cell1.tif", "wt/cell2.tif", "ko/cell1.tif", "ko/t1.tif", "ko/t2.tif"]
OPTIONS = [(*way, *skip) for way in ((), ("overwrite",), ("replace",)) for skip in ((), ("skip_failed",))]
names, picks = st.sampled_from(NAMES), st.integers(0, 11)


def stack_of(name):
    return "ko/t" if name.startswith("ko/t") else name


class File(NamedTuple):
    frames: tuple[int, ...]
    is_damaged: bool = False


class Folder:
    """A source. Every folder's clock starts at the same time, so files of one name often agree in size and time."""

    def __init__(self, path):
        self.path, self.files, self.clock = path, {}, itertools.count(int(LONG_AGO), 10)
        self.history = {}  # every frame that each stack has ever had

    def note(self, name, file):
        self.files[name] = file
        self.history.setdefault(stack_of(name), set()).update(file.frames)

    def pick(self, index):
        return sorted(self.files)[index % len(self.files)]


has_files = precondition(lambda self: self.source.files)
has_results = precondition(lambda self: self.held)


class Lab(RuleBasedStateMachine):
    """After each change that a rule makes, the job may run, and that run may be killed."""

    kind = ""

    def __init__(self):
        super().__init__()
        self.root, self.numbers = Path(tempfile.mkdtemp()), itertools.count(1)
        self.source, self.other_source = (Folder(self.root / "sources" / day / "exp") for day in ("day1", "day2"))
        self.target = Target(self.kind, Disk(self.root / "place"))
        self.held = set()  # the frames that the target shows
        self.needed = set()  # those that it must show again, once a commit that was killed is finished
        self.released = set()  # those that the killed run was allowed to take
        self.users_files = {}  # in the target, those that the user has edited or added
        self.last_read = {}, {}  # the target's files, and the stacks in them
        self.is_routine = True  # since the last finished run, whole stacks have only come and gone
        self.is_current = False  # since then, nothing has changed at all

    def teardown(self):
        shutil.rmtree(self.root)

    # The model

    def given_files(self):
        files = dict(sorted(self.source.files.items()))
        return dict(list(files.items())[:1]) if self.kind == "tiff" else files

    def may_go(self, option):
        """The frames that a run may take out of the target."""
        files = self.given_files()
        remakeable = {frame for file in files.values() for frame in file.frames[: -1 if file.is_damaged else None]}
        intact = {*map(stack_of, files)} - {stack_of(name) for name, file in files.items() if file.is_damaged}
        if "overwrite" in option:  # all but the frames that the target holds under the name of a stack that fails
            history = self.source.history
            at_risk = set().union(*(history[stack] for stack in {*map(stack_of, files)} - intact))
            return (self.held | self.needed) - at_risk.difference(remakeable, *(history[stack] for stack in intact))
        return remakeable.union(*(self.source.history[stack] for stack in intact if "replace" in option))

    def must_finish(self, option):
        if not (files := self.given_files()) or any(file.is_damaged for file in files.values()):
            return False
        return "overwrite" in option or self.is_current or (self.is_routine and self.target.details.grows)

    def assert_holds_the_source(self, stacks):
        for name, file in self.given_files().items():
            if self.kind == "mirror" and f"out/{name}" not in self.users_files:
                assert stacks.get(name) == file.frames or file.is_damaged, f"{name} has another's result"
            elif not self.edited_files() and not file.is_damaged:
                is_held = file.frames in stacks.values() or (len(file.frames) == 1 and file.frames[0] in self.held)
                assert is_held, f"{name} is not in the target"

    def edited_files(self):
        return [name for name in self.users_files if not name.endswith(".txt")]

    def is_marked_unfinished(self):
        return (self.target.place.folder / self.target.name / "UNFINISHED.txt").exists()

    # Running the job

    def run(self, option=(), changes=math.inf):
        sources, outcome = files_in(self.root / "sources"), None
        with self.target.place.killed_after(changes) as lifetime:
            try:
                outcome = self.target.run(self.source.path, **dict.fromkeys(option, True))
            except fs.FmdscaleError:
                if self.must_finish(option):
                    raise
        assert files_in(self.root / "sources") == sources, "a source has changed"

        files = self.target.place.files()
        gone = [name for name, content in self.users_files.items() if files.get(name) != content]
        deletes = "overwrite" in option or "replace" in option
        is_forced = deletes or self.released
        assert not gone or (is_forced and {*gone} <= {*self.edited_files()}), f"the user's {gone} went"
        self.users_files = {name: self.users_files[name] for name in self.users_files.keys() - gone}

        if files != self.last_read[0]:  # reading costs as much as a run
            self.last_read = files, self.target.named_stacks(skipped=self.users_files)
        stacks = self.last_read[1]
        is_finished = outcome is not None and not outcome.failed
        may_go = self.may_go(option if outcome or lifetime.was_killed else ()) | self.released
        self.needed, self.held = (self.needed | self.held) - may_go, set().union(*stacks.values())
        if lifetime.was_killed and deletes:
            self.released = may_go  # the next run may finish this one's commit, and until then the target may not open
        if is_finished or not self.released:
            assert self.needed <= self.held, f"frames {self.needed - self.held} are lost"
            self.needed, self.released = set(), set()
        if is_finished:
            self.assert_holds_the_source(stacks)
            assert not (self.is_routine and self.is_marked_unfinished())
            assert outcome.written == 0 or is_forced or not self.is_current, "finished work was redone"
            self.is_current = not any(file.is_damaged for file in self.given_files().values())
            self.is_routine = self.is_current and not self.edited_files() and (self.is_routine or "overwrite" in option)
        elif option:
            self.is_routine = self.is_current = False

    def changed(self, is_routine, then):
        self.is_current, self.is_routine = False, self.is_routine and is_routine
        if then is not None:
            self.run(changes=then)

    then = st.sampled_from([math.inf, None]) | st.integers(0, 14)  # no run, or one that is allowed so many changes

    @initialize(first=st.lists(names, min_size=1, max_size=3, unique=True), then=then)
    def start(self, first, then):
        for name in first:
            self.record(name, 2, None)
        self.changed(True, then)

    @rule(option=st.sampled_from(OPTIONS), changes=st.just(math.inf) | picks)
    def run_the_job(self, option, changes):
        self.run(option, changes)

    # What happens to the sources

    @rule(name=names, length=st.integers(2, 3), then=then)
    def record(self, name, length, then):
        """A new file, or a new recording under an old name."""
        frames = [next(self.numbers) for _ in range(length if stack_of(name) == name else 1)]
        is_new_stack = stack_of(name) not in self.source.history
        self.source.note(name, File(record(self.source.path / name, frames, next(self.source.clock))))
        self.changed(is_new_stack, then)

    @has_files
    @rule(index=picks, then=then)
    def remove(self, index, then):
        (self.source.path / (name := self.source.pick(index))).unlink()
        del self.source.files[name]
        self.changed(stack_of(name) == name and not self.is_marked_unfinished(), then)

    @has_files
    @rule(index=picks, to=names, then=then)
    def rename(self, index, to, then):
        name = self.source.pick(index)
        if (stack_of(name) == name) == (stack_of(to) == to):
            (self.source.path / to).parent.mkdir(exist_ok=True)
            (self.source.path / name).replace(self.source.path / to)
            self.source.note(to, self.source.files.pop(name))
            self.changed(False, then)

    @has_files
    @rule(index=picks, then=then)
    def touch(self, index, then):
        os.utime(self.source.path / self.source.pick(index), (next(self.source.clock),) * 2)
        self.changed(False, then)

    @has_files
    @rule(index=picks, keeps_time=st.booleans(), then=then)
    def damage_or_mend(self, index, keeps_time, then):
        file = self.source.files[name := self.source.pick(index)]
        flip_bit(self.source.path / name, None if keeps_time else next(self.source.clock))
        self.source.note(name, file._replace(is_damaged=not file.is_damaged))
        self.changed(False, then)

    @has_files
    @rule(index=picks, option=st.sampled_from(OPTIONS[2:]))
    def damage_or_mend_and_force_a_run(self, index, option):
        self.damage_or_mend(index, keeps_time=index % 2, then=None)
        self.run(option)

    @has_files
    @rule(then=then)
    def move_the_folder(self, then):
        (disk := self.source.path.parent / "moved").mkdir()
        self.source.path = self.source.path.rename(disk / "exp")
        self.changed(False, then)

    @rule(name=names, then=then)
    def turn_to_the_other_folder(self, name, then):
        self.source, self.other_source = self.other_source, self.source
        if not self.source.files:
            self.record(name, 2, None)
        self.changed(False, then)

    # What happens to the results

    @has_results
    @rule(index=picks, harm=st.sampled_from(["edit", "append", "delete"]), then=then)
    def change_a_result(self, index, harm, then):
        """The shards of a Zarr store are no files that a user edits, so those are only deleted."""
        if not (files := sorted(self.target.pixel_files().items())):
            return
        name, content = files[index % len(files)]
        if harm == "delete" or self.target.name.endswith(".zarr"):
            self.target.place.delete(name)
            self.users_files.pop(name, None)
        else:
            ending = content[-1:] + b"notes" if harm == "append" else bytes([(content[-1] + 1) % 256])
            self.users_files[name] = content[:-1] + ending
            self.target.place.put(name, self.users_files[name])
        self.held, self.needed = self.target.frames(skipped=self.users_files), set()
        self.changed(False, then)

    @precondition(lambda self: self.held and self.kind in ("ome-zarr", "mirror", "fmd"))
    @rule()
    def add_notes(self):
        self.users_files[name := f"{self.target.name}/notes.txt"] = b"mine"
        self.target.place.put(name, b"mine")


@pytest.mark.timeout(0)
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_lost_in_any_sequence(kind, request):
    asked = request.config.getoption("sequences")
    count = math.ceil(asked / len(KINDS)) if asked else 5
    own = settings(max_examples=count, stateful_step_count=6, derandomize=not asked, report_multiple_bugs=False)
    run_state_machine_as_test(type("Lab", (Lab,), {"kind": kind}), settings=own)
