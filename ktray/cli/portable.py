"""Makes options mean the same in Ray's processes, which have another working folder and another home."""

from pathlib import Path

from ktray.settings import Settings


def portable(settings: Settings) -> Settings:
    from ktray.chat.overrides import with_portable_overrides
    from ktray.kvcache.disk.folder import cache_folder

    changes = {"model_name": settings.served_name}
    if settings.cache_dir:
        changes["cache_dir"] = str(cache_folder(settings.cache_dir))
    if (path := Path(settings.model)).exists():
        changes["model"] = str(path.absolute())
    return with_portable_overrides(settings).model_copy(update=changes)
