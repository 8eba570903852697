"""A task with every file that it reads, to be run on another machine."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch

from gemmlab.checkpoints.load import layer_tensors
from gemmlab.report.manifest import capture_files
from gemmlab.report.parameters import PATHS
from gemmlab.report.tasks import Task

_PROFILES = ("device", "devices", "compared")


@dataclass(frozen=True)
class Parcel:
    """`places` gives each path among the parameters its place among the `files`."""

    task: Task
    files: dict[str, bytes]
    places: dict[str, str]

    def unpack(self, folder: Path) -> Task:
        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(moved, value))
            return str(folder / self.places[value]) if value in self.places else value

        (folder / "notebooks").mkdir()
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        notebook, given = self.task.notebook, self.task.parameters
        return replace(
            self.task,
            notebook=replace(notebook, path=folder / "notebooks" / notebook.path.name),
            parameters={k: moved(v) if k in (*PATHS, *_PROFILES) else v for k, v in given.items()},
        )


def pack(task: Task) -> Parcel:
    """Of a safetensors checkpoint, only the layer and the configuration go along."""
    home = task.notebook.path.parent
    files = {
        f"notebooks/{path.relative_to(home).as_posix()}": path.read_bytes() for path in task.modules
    }
    places: dict[str, str] = {}
    for key in (*PATHS, *_PROFILES):
        value = task.parameters.get(key) or []
        for name in [value] if isinstance(value, str) else value:
            if not (path := Path(name)).is_absolute():  # a packaged profile
                continue
            place = places[name] = f"{len(places)}/{path.name}"
            if key == "captures":
                found = capture_files(name)
                files |= {
                    f"{place}/{f.relative_to(path).as_posix()}": f.read_bytes() for f in found
                }
            elif key == "checkpoint" and path.suffix.lower() != ".gguf":
                configs = (path if path.is_dir() else path.parent).glob("*config.json")
                files |= {f"{place}/{config.name}": config.read_bytes() for config in configs}
                tensors = layer_tensors(path, task.parameters["layer"])
                files[f"{place}/model.safetensors"] = safetensors.torch.save(tensors)
            else:
                files[place] = path.read_bytes()
    return Parcel(task, files, places)
