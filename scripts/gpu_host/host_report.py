"""The report of a GPU host, which grows with each stage, also over several calls.

It is three files, since a host may give back only a few: report.md, report.json and logs.zip.
"""

import json
import sys
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

_REHEARSAL_NOTICE = (
    "**This is a rehearsal with tiny shapes on the CPU. It shows that the stages run. "
    "No GPU was used, and none of its figures is a measurement.**"
)


@dataclass(frozen=True)
class StageResult:
    status: str
    seconds: float = 0.0
    summary: str = ""  # In Markdown.
    kernel_warnings: list[str] = field(default_factory=list)
    figures: dict = field(default_factory=dict)


class HostReport:
    def __init__(
        self, folder: Path, stage_names: list[str], host: dict[str, str], rehearsal: bool
    ) -> None:
        self.folder, self._stage_names = folder, stage_names
        self._host, self._rehearsal = host, rehearsal
        self._stages: dict[str, dict] = {}
        if (folder / "report.json").exists():
            earlier = json.loads((folder / "report.json").read_text())
            if earlier["rehearsal"] != rehearsal:
                sys.exit(
                    f"Error: a rehearsal and a real run cannot share {folder}. "
                    "Give --report another folder."
                )
            self._stages = earlier["stages"]
        folder.mkdir(parents=True, exist_ok=True)

    def record(self, name: str, result: StageResult, files: Path | None = None) -> None:
        """Replaces what an earlier run of this stage left."""
        self._stages[name] = asdict(result) | {"host": self._host}
        self._replace_logs(name, files)
        data = {"rehearsal": self._rehearsal, "stages": self._stages}
        self._write("report.json", json.dumps(data, indent=2))
        self._write("report.md", self._markdown())

    def _write(self, name: str, text: str) -> None:
        staging = self.folder / f"{name}.partial"
        staging.write_text(text + "\n", encoding="utf-8")
        staging.replace(self.folder / name)

    def _replace_logs(self, name: str, files: Path | None) -> None:
        archive, staging = self.folder / "logs.zip", self.folder / "logs.zip.partial"
        with zipfile.ZipFile(staging, "w", zipfile.ZIP_DEFLATED) as new:
            if archive.exists():
                with zipfile.ZipFile(archive) as old:
                    for entry in old.infolist():
                        if not entry.filename.startswith(f"{name}/"):
                            new.writestr(entry, old.read(entry))
            if files is not None:
                for path in sorted(files.iterdir()):
                    new.write(path, f"{name}/{path.name}")
        staging.replace(archive)

    def _markdown(self) -> str:
        paragraphs = ["# GPU report"]
        if self._rehearsal:
            paragraphs = ["# Rehearsal of the GPU report", _REHEARSAL_NOTICE]
        paragraphs.append(self._status_table())
        rows = [f"| {fact} | {value} |" for fact, value in self._host.items()]
        paragraphs.append("\n".join(["| Host | |", "|---|---|", *rows]))
        for name in self._stage_names:
            if name in self._stages:
                paragraphs += [f"## {name}", *self._section(self._stages[name])]
        return "\n\n".join(filter(None, paragraphs))

    def _status_table(self) -> str:
        lines = ["| Stage | Status | Seconds |", "|---|---|---|"]
        for name in self._stage_names:
            if stage := self._stages.get(name):
                lines.append(f"| {name} | {stage['status']} | {stage['seconds']:.0f} |")
            else:
                lines.append(f"| {name} | not run | |")
        return "\n".join(lines)

    def _section(self, stage: dict) -> list[str]:
        paragraphs = []
        # An earlier call may have had another GPU or another commit than the table shows.
        for fact, value in stage["host"].items():
            if self._host.get(fact) != value:
                paragraphs.append(f"This stage ran with {fact}: {value}.")
        if stage["kernel_warnings"]:
            paragraphs.append("**Some fast kernels were not used:**")
            paragraphs.append("\n".join(f"- {line}" for line in stage["kernel_warnings"]))
        return [*paragraphs, stage["summary"].strip()]
