"""Which reader a file needs."""

from pathlib import Path

from banditsim.data.source import Source, in_memory


def open_source(path: Path) -> Source:
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq

        return in_memory(pq.read_table(path))
    import duckdb

    return in_memory(duckdb.read_csv(str(path), all_varchar=True).to_arrow_table())
