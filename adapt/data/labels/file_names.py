"""Resolution of the file names in a label file to existing files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

# Label Studio prefixes the name of an uploaded file with 8 hexadecimal digits.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
# Directories that labelling tools add. They do not identify the directory of the image.
_TOOL_DIRECTORY = re.compile(r"(.*/)?upload(/\d+)?|((images?|imgs?|data|jpegimages)/?)+\d*")
PathParts = tuple[str, ...]


class Unresolved(NamedTuple):
    cause: str  # completes "the file refers to NAME, which ..."


class _Match(NamedTuple):
    candidate_index: int
    depth: int  # the number of trailing directories that the name and the candidate share
    unmatched_directories: PathParts  # the name's leading directories


def resolve_file_names(
    names: Sequence[str], candidates: Sequence[str], location: str, root_parts: PathParts = ()
) -> list[int | Unresolved]:
    """Return for each of `names` its index in `candidates`, or an `Unresolved` with the cause.

    A name may have more or fewer leading directories than its file, but no conflicting directory.
    Two different names never resolve to the same file.

    Args:
        names: File names as labelling tools write them: paths of any system, or URLs.
        candidates: The relative paths of the files that exist.
        location: The location of the candidates, for error messages: "under DIR" or "in FILE".
        root_parts: The components of the path that `candidates` are relative to.
    """
    resolver = _FileNameResolver(candidates, location, root_parts)
    matches = [resolver.find_match(name) for name in names]
    # If "site1/a.jpg" matches with its directory, "site2/b.jpg" must also match with "site2".
    label_roots = {m.unmatched_directories for m in matches if isinstance(m, _Match) and m.depth}
    names_by_candidate: dict[int, str] = {}
    results: list[int | Unresolved] = []
    for name, match in zip(names, matches, strict=True):
        if isinstance(match, Unresolved):
            results.append(match)
        elif (
            (directories := match.unmatched_directories)
            and not _is_tool_directory(directories)
            and any(directories[:length] in label_roots for length in range(len(directories)))
        ):
            results.append(resolver.describe_directory_mismatch(match.candidate_index))
        elif (other_name := names_by_candidate.setdefault(match.candidate_index, name)) != name:
            candidate = candidates[match.candidate_index]
            results.append(Unresolved(f"resolves to {candidate} {location}, as {other_name} does"))
        else:
            results.append(match.candidate_index)
    return results


class _FileNameResolver:
    def __init__(self, candidates: Sequence[str], location: str, root_parts: PathParts) -> None:
        self.candidates, self.location = candidates, location
        self.root_parts = _split_path("/".join(root_parts))
        self.parts = [_split_path(candidate) for candidate in candidates]
        self.directory_names = {name.casefold() for parts in self.parts for name in parts[:-1]}
        self.indices_by_path, self.indices_by_suffix = defaultdict(list), defaultdict(list)
        for index, parts in enumerate(self.parts):
            self.indices_by_path[parts].append(index)
            for suffix in _list_suffixes(parts):
                self.indices_by_suffix[suffix].append(index)

    def find_match(self, name: str) -> _Match | Unresolved:
        for parts in _iter_name_variants(name):
            if indices := self.indices_by_path.get(parts):
                return self._select_match(parts, indices)
            # The longest suffix comes first, since many directories may have a file of this name.
            for indices in filter(None, map(self.indices_by_suffix.get, _list_suffixes(parts))):
                if any(self._match_directories(parts, index) for index in indices):
                    return self._select_match(parts, indices)
            if indices:
                return self.describe_directory_mismatch(indices[0])
        return Unresolved(f"is not {self.location}")

    def describe_directory_mismatch(self, index: int) -> Unresolved:
        return Unresolved(
            f"is not {self.location}; {self.candidates[index]} is in another directory"
        )

    def _select_match(self, parts: PathParts, indices: Sequence[int]) -> _Match | Unresolved:
        matches = [match for index in indices if (match := self._match_directories(parts, index))]
        if not matches:
            return self.describe_directory_mismatch(indices[0])

        def get_rank(match: _Match) -> tuple[int, bool]:
            return match.depth, self.parts[match.candidate_index][-1] == parts[-1]

        best_rank = max(map(get_rank, matches))
        best_match, *tied_matches = (match for match in matches if get_rank(match) == best_rank)
        if tied_matches:
            best_candidate = self.candidates[best_match.candidate_index]
            tied_candidate = self.candidates[tied_matches[0].candidate_index]
            return Unresolved(f"may be {best_candidate} or {tied_candidate} {self.location}")
        return best_match

    def _match_directories(self, parts: PathParts, index: int) -> _Match | None:
        """Match the directories of `parts` with those of a candidate, from the innermost."""
        name_directories = list(parts[:-1])
        file_directories = [*self.root_parts, *self.parts[index][:-1]]
        while (
            name_directories
            and file_directories
            and name_directories[-1].casefold() == file_directories[-1].casefold()
        ):
            del name_directories[-1], file_directories[-1]
        depth = len(parts) - 1 - len(name_directories)
        if not name_directories:
            return _Match(index, depth, ())
        if not depth and name_directories[-1].casefold() in self.directory_names:
            return None  # the named directory exists but does not contain the file
        if len(file_directories) > len(self.root_parts):  # conflicting directory names
            is_numeric = name_directories[-1].isdigit() and file_directories[-1].isdigit()
            if is_numeric or not _is_tool_directory(tuple(name_directories)):
                return None
        return _Match(index, depth, tuple(name_directories))


def _iter_name_variants(name: str) -> Iterator[PathParts]:
    """Yield `name` as written, then as a URL's path, then without an upload prefix."""
    if not (parts := _split_path(name)):
        return
    yield parts
    # Label Studio's local storage has the path in the query parameter `d`.
    url_path = re.sub(r"[?#].*", "", re.sub(r"^.*/local-files/\?d=([^&]*).*", r"\1", name))
    if parts := _split_path(unquote(url_path)):
        yield parts
        yield *parts[:-1], UPLOAD_PREFIX.sub("", parts[-1])


def _list_suffixes(parts: PathParts) -> list[str]:
    """Return the case-folded trailing components of a path, from all of them to the last one."""
    return ["/".join(parts[start:]).casefold() for start in range(len(parts))]


def _split_path(name: str) -> PathParts:
    parts = normalize("NFC", name).replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _is_tool_directory(directories: PathParts) -> bool:
    is_url_host = len(directories) == 2 and directories[0].endswith(":")
    return is_url_host or bool(_TOOL_DIRECTORY.fullmatch("/".join(directories).casefold()))
