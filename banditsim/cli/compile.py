"""`banditsim compile`: compile every part now, so that no later command has to."""

from banditsim.cli.terminal import complain, progress_bar


def compile_all() -> None:
    """Compile every part now, for a container image or a cluster.

    Other commands compile what they need on first use, which takes some seconds. After this one they compile nothing,
    on any processor of this architecture, even where nothing can be written. The code is kept inside the package, or in
    your cache folder if the package is read-only. NUMBA_CACHE_DIR names another folder, for this and later commands.
    """
    from banditsim.jit import cache
    from banditsim.jit.compile import all_parts

    parts = all_parts()
    missing = [part for part in parts if not part.is_prepared()]
    if not missing:
        print(f"All {len(parts)} parts are already compiled.")
        return
    if cache.writable_folder() is None:
        raise cache.no_folder_error()
    complain("Compiling for every processor of this architecture. This takes about half a minute.")
    with progress_bar("Compiling") as show_progress:
        for done, part in enumerate(missing):
            show_progress(done / len(missing))
            part.prepare()
    print(f"All {len(parts)} parts are compiled, and kept in {cache.writable_folder()}.")
