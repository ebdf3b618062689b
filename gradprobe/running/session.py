"""One run of a script: its files, its model, and what is printed at the end."""

import itertools
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ..data import History
from ..data.phrases import count
from ..data.streaming import launcher_rank, path_for_rank
from ..diagnosis import Finding, diagnose, overview, require_kinds
from ..display import report
from .script import AfterImport, StopScript, execute

if TYPE_CHECKING:
    from .first_batch import FirstBatch
    from .model_finder import ModelFinder, Watched

NO_MODEL = (
    "no model was seen to train in this process. If the script starts processes of its "
    "own, use gradprobe.watch(model) in them, or launch it with torchrun. If it trains in a "
    "thread, join that thread before the script ends."
)


@dataclass
class Options:
    folder: Path
    steps: int | None
    every: int
    model: str | None
    check: bool
    causal: bool
    ignore: list[str]


def run(script: str, arguments: list[str], options: Options) -> int:
    """Return the script's exit code."""
    if not Path(script).is_file():
        raise FileNotFoundError(f"there is no script {script}")
    require_kinds(options.ignore)
    session = Session(script, options)
    checks = options.check or options.causal
    begin = session.check_first if checks else session.look_for_model
    AfterImport("torch", begin).install()
    process = os.getpid()
    code = execute(script, arguments)
    if os.getpid() == process:  # else the script has forked
        session.finish(failed=code != 0)
    return code


class Session:
    def __init__(self, script: str, options: Options) -> None:
        self.script_name = Path(script).name
        self.options = options
        self.finder: ModelFinder | None = None
        self.first_batch: FirstBatch | None = None
        # Absolute, since the script may change its working folder.
        self.history_path, self.report_path = reserve_files(options.folder.absolute())

    def check_first(self) -> None:
        from .first_batch import FirstBatch

        options = self.options
        self.first_batch = FirstBatch(
            options.model, options.causal, say, then=self.look_for_model
        )

    def look_for_model(self) -> None:
        from .model_finder import ModelFinder

        for_watch = {"every": self.options.every, "ignore": self.options.ignore}
        self.finder = ModelFinder(
            self.options.model, self.history_path, for_watch, self.after_step, say
        )

    def after_step(self, step: int) -> None:
        if step + 1 == self.options.steps:
            say(f"stopping after {self.options.steps} steps.")
            raise StopScript

    def finish(self, failed: bool) -> None:
        if self.first_batch and self.first_batch.is_waiting:
            self.first_batch.stop_waiting()
            if self.options.model:
                say(f"no model {self.options.model!r} was called with gradients on.")
        if self.finder:
            with suppress(StopScript):
                self.finder.close(failed)
        watched = self.finder.watched if self.finder else []
        if not watched or not watched[0].watcher.history.recorded:
            path_for_rank(self.history_path, launcher_rank()).unlink(missing_ok=True)
            reason = self.finder.why_none() if self.finder else ""
            say(reason or NO_MODEL)
        for each in watched:
            if each.watcher.history.recorded and launcher_rank() == 0:
                self.present(each, is_named=len(watched) > 1)
            elif each.tag:
                say(f"{each.title} took no step.")

    def present(self, watched: "Watched", is_named: bool) -> None:
        history = watched.watcher.history
        findings = diagnose(history, self.options.ignore)
        checked = [] if watched.tag else self.first_batch_problems(findings)
        subject = watched.title if is_named else ""
        print(f"\n{describe(history, checked + findings, subject)}\n")
        history_name = f"{self.history_path.stem}{watched.tag}.jsonl"
        report_name = f"{self.report_path.stem}{watched.tag}.html"
        print(f"History: {self.options.folder / history_name}", flush=True)
        report(
            history,
            self.report_path.with_name(report_name),
            title=f"{self.script_name}, {watched.title}",
            ignore=self.options.ignore,
            checked=checked,
        )
        print(f"Report:  {self.options.folder / report_name}")

    def first_batch_problems(self, watched: list[Finding]) -> list[Finding]:
        """They are listed again, or a long run would bury them."""
        kinds = {finding.kind for finding in watched if finding.severity == "problem"}
        checked = self.first_batch.findings if self.first_batch else []
        problems = [finding for finding in checked if finding.severity == "problem"]
        return [finding for finding in problems if finding.kind not in kinds]


def reserve_files(folder: Path) -> tuple[Path, Path]:
    """The first names that no earlier run has used, and no other run is using."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        suffix = f"-{number}" if number > 1 else ""
        history_path = folder / f"history{suffix}.jsonl"
        report_path = folder / f"report{suffix}.html"
        with suppress(FileExistsError):
            if not report_path.exists():
                path_for_rank(history_path, launcher_rank()).touch(exist_ok=False)
                break
    return history_path, report_path


def say(message: str) -> None:
    if launcher_rank() == 0:
        print(f"gradprobe: {message}", file=sys.stderr, flush=True)


def describe(history: History, findings: list[Finding], model: str = "") -> str:
    span = count(len(history.all_steps), "step")
    if model:
        span += f" of {model}"
    if history.cut_short:
        span += ", in a run that was cut short"
    if not findings:
        return f"gradprobe has no finding in {span}. {overview(history)}"
    return "\n\n".join([f"What gradprobe found in {span}:", *map(str, findings)])
