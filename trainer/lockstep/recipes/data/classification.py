"""Opens classification data in whichever supported form it is."""

from pathlib import Path

from lockstep.errors import BadInput
from lockstep.recipes.data import arrays, images
from lockstep.recipes.data.image_tree import unwrapped
from lockstep.recipes.data.splits import Splits


def open_data(data: str, *, image_size: int, augment: bool) -> Splits:
    if data == "digits":
        return arrays.digits()
    path = Path(data).expanduser()
    try:
        if not path.exists():
            raise BadInput(
                f"params.data: {path.absolute()} does not exist; name a folder of images or IDX"
                " files, an .npz file, or digits"
            )
        if path.is_file():
            return arrays.npz(path)
        inner = unwrapped(path)
        idx = arrays.idx_folder(path) or arrays.idx_folder(inner)
        return idx or images.image_folder(inner, image_size, augment=augment)
    except PermissionError as error:
        raise BadInput(f"params.data: no permission to read {error.filename}") from None
