"""From the data flags to opened sources: which files, which tokenizer, which delimiters."""

import itertools
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from fms_fsdp.config.choices import Task
from fms_fsdp.config.flags import Config
from fms_fsdp.data import listing as listings
from fms_fsdp.data.cache import Cache
from fms_fsdp.data.catalog import open_catalog
from fms_fsdp.data.chat.packs import open_packs
from fms_fsdp.data.chat.template import ChatTemplate, resolve_template
from fms_fsdp.data.embedded import embedded_corpus
from fms_fsdp.data.formats.detect import IN_PLACE, TEXT_FORMATS, Format
from fms_fsdp.data.formats.documents import Delimiters, Reading
from fms_fsdp.data.prepared import Prepared
from fms_fsdp.data.source import Counting, Source
from fms_fsdp.data.survey import survey
from fms_fsdp.data.tape import Tape
from fms_fsdp.data.tokenizer import BYTES, Tokenizer, load_tokenizer
from fms_fsdp.errors import UserError
from fms_fsdp.runtime import console, files

# The name of the one source where --datasets is not given.
WHOLE = "."
# By the source's name; None is the held-out data.
_Paths = dict[str | None, Path]


@dataclass(frozen=True)
class Vocabulary:
    """What a model, or a run, knows about its tokens."""

    tokenizer: Tokenizer | None = None
    eos: int | None = None
    bos: int | None = None
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Corpus:
    sources: dict[str, Source]
    shares: dict[str, Fraction]
    held_out: Source | None
    vocabulary: Vocabulary
    # The settings that cut and shuffle the rows, by the name of their flag.
    cutting: dict[str, Any]
    manifests: list[Prepared]


def open_corpus(
    config: Config, model: Vocabulary, vocab_size: int, in_a_hurry: bool, training: bool = True
) -> Corpus:
    """Indexes and converts whatever the cache lacks. Without `training`, only the held-out data."""
    cache = Cache(config.cache_dir or files.default_cache(), in_a_hurry)
    paths = _source_paths(config, cache) if training else {}
    if config.eval_data_path is not None:
        paths[None] = config.eval_data_path
    opener = _open_conversations if config.task is Task.SFT else _open_documents
    opened, vocabulary, cutting, manifests = opener(config, paths, model, cache)
    sources = {name: source for name, source in opened.items() if name is not None}
    if config.use_dummy_dataset:
        sources, cutting = {WHOLE: Counting(vocab_size, config.seq_length)}, {}
    shares = {name: source.rows_per_epoch for name, source in sources.items()}
    if config.weights and training:
        shares = dict(zip(sources, config.weights, strict=True))
    cutting |= {"task": str(config.task), "seq_length": config.seq_length, "seed": config.seed}
    return Corpus(sources, shares, opened.get(None), vocabulary, cutting, manifests)


def _source_paths(config: Config, cache: Cache) -> _Paths:
    if config.use_dummy_dataset:
        return {}
    if config.data_path is None:
        console.warn(
            "NO --data_path WAS GIVEN. Using the embedded corpus, Python's own manual: "
            "enough for a trial, not for a model."
        )
        return {WHOLE: embedded_corpus(cache)}
    if not config.datasets:
        if listings.has_ibm_datasets(config.data_path):
            raise UserError(
                f"{config.data_path} holds dataset=* folders. Name those to train on, and their "
                "shares, with --datasets and --weights."
            )
        return {WHOLE: config.data_path}
    paths: _Paths = {str(Path(name)): config.data_path / name for name in config.datasets}
    real = sorted((config.data_path / name).resolve() for name in config.datasets)
    for outer, inner in itertools.pairwise(real):
        if inner.is_relative_to(outer):
            raise UserError(
                f"--datasets would read {inner} twice, also as part of {outer}. Drop one."
            )
    return paths


_Opened = tuple[dict[str | None, Source], Vocabulary, dict[str, Any], list[Prepared]]


def _open_documents(config: Config, paths: _Paths, model: Vocabulary, cache: Cache) -> _Opened:
    found = {name: survey(path, config, name is None, cache) for name, path in paths.items()}
    prepared = {manifest for each in found.values() for manifest in each.manifests}
    manifests = sorted(prepared, key=lambda manifest: manifest.folder)
    formats = {kind for each in found.values() for kind in each.formats}
    vocabulary = _vocabulary(config, model, manifests, formats)
    if not found:
        return {}, vocabulary, {}, manifests
    if vocabulary.eos is None:
        raise UserError(
            "Nothing says which token ends a document. Give --eos_token, or the --tokenizer_path "
            "that the data was made with."
        )
    delimiters = Delimiters(vocabulary.eos, vocabulary.bos, config.strip_tokens)
    reading = Reading(delimiters, config.col_name, config.token_dtype)
    tapes: dict[str | None, Source] = {}
    for name, each in found.items():
        tokenizer = vocabulary.tokenizer if each.formats - set(IN_PLACE) else None
        catalog = open_catalog(each, reading, tokenizer, cache)
        tape = Tape(each.given, catalog, delimiters, config.seq_length, config.seed)
        if tape.tokens == 0:
            raise UserError(f"{tape.path} holds no tokens. Check the path.")
        tapes[name] = tape
    reads_text = any(found[name].formats & set(TEXT_FORMATS) for name in found if name is not None)
    cutting = {
        "tokenizer_path": vocabulary.tokenizer.digest
        if vocabulary.tokenizer and reads_text
        else None,
        "eos_token": delimiters.eos,
        "bos_token": delimiters.bos,
        "strip_tokens": sorted(set(delimiters.strip)),
    }
    return tapes, vocabulary, cutting, manifests


def _vocabulary(
    config: Config, model: Vocabulary, manifests: list[Prepared], formats: set[Format]
) -> Vocabulary:
    chosen = with_tokenizer(model, config.tokenizer_path)
    if chosen.tokenizer is None and manifests:
        chosen = replace(chosen, tokenizer=manifests[0].tokenizer())
    if chosen.tokenizer is None and formats <= set(TEXT_FORMATS) and not config.use_dummy_dataset:
        chosen = _of_tokenizer(load_tokenizer(BYTES))
    if manifests and manifests[0].eos is not None:
        chosen = replace(chosen, eos=manifests[0].eos, bos=manifests[0].bos)
    eos = chosen.eos if config.eos_token is None else config.eos_token
    if eos is None and Format.IBM_ARROW in formats and formats <= {Format.IBM_ARROW, *TEXT_FORMATS}:
        eos = 0
    bos = chosen.bos if config.bos_token == "auto" else config.bos_token
    return _stopping_at(replace(chosen, eos=eos, bos=bos), eos)


def _open_conversations(config: Config, paths: _Paths, model: Vocabulary, cache: Cache) -> _Opened:
    found = {
        name: listings.list_files(path, config.file_type, name is None, cache.own_folders)
        for name, path in paths.items()
    }
    for listing in found.values():
        console.say(*listing.left_out)
    vocabulary = with_tokenizer(model, config.tokenizer_path)
    if vocabulary.tokenizer is None:
        vocabulary = _of_tokenizer(load_tokenizer(BYTES))
    tokenizer = vocabulary.tokenizer
    assert tokenizer is not None
    if config.chat_template is not None:
        tokenizer = tokenizer.with_template(resolve_template(config.chat_template, tokenizer))
    if tokenizer.chat_template is not None:
        end_of_turn = ChatTemplate(tokenizer).end_of_turn
        if end_of_turn is None:
            console.warn("The chat template ends no answer with a special token to stop at.")
        vocabulary = _stopping_at(replace(vocabulary, tokenizer=tokenizer), end_of_turn)
    packs: dict[str | None, Source] = {
        name: open_packs(listing, tokenizer, config.col_name, config.seq_length, config.seed, cache)
        for name, listing in found.items()
    }
    template = files.digest_of(tokenizer.chat_template)
    return packs, vocabulary, {"tokenizer_path": tokenizer.digest, "chat_template": template}, []


def with_tokenizer(model: Vocabulary, path: str | None) -> Vocabulary:
    if path is None:
        return model
    tokenizer = load_tokenizer(path)
    if model.tokenizer is not None and model.tokenizer.digest != tokenizer.digest:
        console.warn(f"--tokenizer_path={tokenizer.name} is another tokenizer than the model's.")
        return _of_tokenizer(tokenizer)
    eos = model.eos if tokenizer.eos is None else tokenizer.eos
    return replace(
        _of_tokenizer(tokenizer), eos=eos, stop_ids=model.stop_ids if model.tokenizer else ()
    )


def _of_tokenizer(tokenizer: Tokenizer) -> Vocabulary:
    return Vocabulary(tokenizer, tokenizer.eos, tokenizer.bos)


def _stopping_at(vocabulary: Vocabulary, token: int | None) -> Vocabulary:
    ids = (token, vocabulary.eos, *vocabulary.stop_ids)
    return replace(vocabulary, stop_ids=tuple(dict.fromkeys(i for i in ids if i is not None)))
