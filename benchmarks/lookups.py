"""The cache's costs: memory per entry, hit time against GPTCache and the encoder, and misses."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from sklearn.linear_model import LogisticRegression

from benchmarks import streams
from benchmarks.measure import batches, interleave, rate, report, run
from benchmarks.streams import with_cache
from laya_plugins import Runtime, pack

WIDTH = 128
CHUNK = 10_000


def vectors(chunk: int) -> np.ndarray:
    return np.random.default_rng(chunk).standard_normal((CHUNK, WIDTH), np.float32)


def filled_runtime(folder: Path, entries: int) -> Runtime:
    """Fill a cache that needs only one neighbour and audits nothing, so any probe can hit."""
    always_reuse = {"max_disagreement": "off", "reuse_threshold": 0.0, "min_observations": 1}
    runtime = with_cache(
        folder, mode="similar", bypass="never", size=entries, seed=0, **always_reuse
    )
    runtime.decide_many(vectors(0))
    before = psutil.Process().memory_info().rss
    for chunk in range(1, entries // CHUNK):
        runtime.decide_many(vectors(chunk))
    cache = runtime._current().cache_state
    arrays = cache.exact.entries, cache.exact.buckets, cache.exact.scores, *cache.lsh._insert.args
    allocated_bytes = sum(getattr(array, "nbytes", 0) for array in arrays)
    rss_growth = psutil.Process().memory_info().rss - before
    print(
        f"{runtime.stats()['cache']['entries']:,} entries: "
        f"{allocated_bytes / entries:.0f} bytes each allocated; "
        f"the process grew by {rss_growth / (entries - CHUNK):.0f}"
    )
    return runtime


def probes(entries: int, count: int) -> np.ndarray:
    """Return stored vectors from all over the cache, perturbed to a cosine of about 0.99."""
    chunks = np.linspace(0, entries // CHUNK - 1, 10).astype(int)
    stored = np.concatenate([vectors(chunk)[: count // 10] for chunk in chunks])
    random = np.random.default_rng(0)
    return random.permutation(stored + 0.14 * random.standard_normal(stored.shape, np.float32))


def gptcache(work: Path, entries: int):
    """Time GPTCache's `get`, on faiss and SQLite. Embeddings are precomputed, so not timed."""
    from gptcache import Cache, Config
    from gptcache.adapter import api
    from gptcache.manager import manager_factory
    from gptcache.processor.pre import get_prompt
    from gptcache.similarity_evaluation.distance import SearchDistanceEvaluation

    shutil.rmtree(work / "gptcache", ignore_errors=True)
    manager = manager_factory(
        "sqlite,faiss",
        str(work / "gptcache"),
        eviction_params={"max_size": 2 * entries},
        vector_params={"dimension": WIDTH},
    )
    for chunk in range(entries // CHUNK):
        texts = [f"{chunk} {row}" for row in range(CHUNK)]
        manager.import_data(texts, texts, list(vectors(chunk)), [None] * CHUNK)
    cache, queries = Cache(), probes(entries, 20)
    cache.init(
        pre_embedding_func=get_prompt,
        embedding_func=lambda prompt, **_: queries[int(prompt)],
        data_manager=manager,
        similarity_evaluation=SearchDistanceEvaluation(),
        config=Config(disable_report=True),
    )

    def hit(number: int) -> None:
        assert api.get(str(number), cache_obj=cache)

    return rate(hit, range(len(queries)))


def vector_hits(work: Path) -> None:
    sample, folder = vectors(999)[:1000], work / "vectors"
    model = LogisticRegression().fit(sample, sample[:, 0] > 0)
    pack(model, data=sample, out=folder, overwrite=True)
    caches = {entries: filled_runtime(folder, entries) for entries in (200_000, 2_000_000)}
    one, many = {"GPTCache, 200,000 entries": gptcache(work, 200_000)}, {}
    for entries, runtime in caches.items():
        queries = probes(entries, 20_000)
        hits = np.array(runtime.decide_many(queries).sources) == "similar"
        print(f"{entries:,} entries: LSH finds {hits.mean():.0%} of the probes; those are timed")
        queries = queries[hits]
        one[f"decide, {entries:,} entries"] = rate(runtime.decide, queries[:5000])
        many[f"decide_many, {entries:,} entries"] = rate(
            runtime.decide_many, batches(queries, 256), 256
        )
    report("A similar hit", interleave(one, 5))
    report("Similar hits in batches of 256", interleave(many, 5))


def text_hits(data: Path, work: Path) -> None:
    folder, traffic, _ = streams.stream(data, work, "banking77")
    texts = traffic["text"][:300].tolist()
    always_reuse = {"max_disagreement": "off", "reuse_threshold": 0.0, "min_observations": 1}
    cached = with_cache(
        folder, mode="similar", bypass="never", similarity_threshold=0.6, **always_reuse
    )
    cached.decide_many([{"text": text} for text in texts])
    queries = [{"text": f"Hi, {text}"} for text in texts]
    queries = [record for record in queries if cached.decide(record).source == "similar"]
    rounds = {
        "the bundle with no cache": rate(with_cache(folder, mode="off").decide, queries),
        "a similar hit": rate(cached.decide, queries),
    }
    report("One text of Banking77", interleave(rounds, 5))


def no_repeats(data: Path, work: Path) -> None:
    """Time traffic with no repeats, made by sampling each column independently.

    The time includes warm-up, and the periods in which a bypassed cache is tried again.
    """
    folder, traffic, _ = streams.stream(data, work, "bank_marketing")
    random = np.random.default_rng(0)
    values = {name: column.unique() for name, column in traffic.items()}
    for size, rounds, rows in ((1, 600, 512), (256, 500, 2048)):
        runtimes = {mode: with_cache(folder, mode=mode) for mode in ("off", "exact", "similar")}
        seconds = dict.fromkeys(runtimes, 0.0)
        for _ in range(rounds):
            drawn = {name: random.choice(choices, rows) for name, choices in values.items()}
            records = pd.DataFrame(drawn).to_dict("records")
            for mode in random.permutation(list(runtimes)):
                runtime = runtimes[mode]
                call_and_inputs = (
                    (runtime.decide, records)
                    if size == 1
                    else (runtime.decide_many, batches(records, size))
                )
                seconds[mode] += rows / rate(*call_and_inputs, size)()
        rates = {mode: [rounds * rows / total] for mode, total in seconds.items()}
        report(f"{rounds * rows:,} records with no repeats, bypass on, {size} a call", rates)


def main(data: Path, work: Path) -> None:
    vector_hits(work)
    text_hits(data, work)
    no_repeats(data, work)


if __name__ == "__main__":
    run(main)
