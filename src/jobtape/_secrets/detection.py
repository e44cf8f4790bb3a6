"""Which variables and arguments are secret, and what of the environment and the command may be stored."""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from jobtape._base.text import storable
from jobtape._secrets.masking import REACH_BYTES, Masker, replace_tokens

MASK = "***"

_USEFUL_NAMES = (
    "PATH LD_LIBRARY_PATH LD_PRELOAD PYTHONPATH VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV LOADEDMODULES "
    "R_LIBS R_LIBS_USER JAVA_HOME TMPDIR LANG LC_ALL RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT "
    "ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES OPENBLAS_NUM_THREADS MKL_NUM_THREADS PMI_RANK PMIX_RANK "
    "JOB_ID APPTAINER_CONTAINER SINGULARITY_CONTAINER"
)
_USEFUL_PREFIXES = ("PBS_", "CUDA_", "NCCL_", "OMP_", "OMPI_COMM_", "TORCHELASTIC_")
_MAX_VALUE_CHARS = 4096
_MIN_SECRET_CHARS = 8  # A shorter value, such as "1" or "true", would be masked all over the command and its output.
_COMMON_VALUES = (
    "password changeme postgres disabled required optional undefined anonymous placeholder unlimited "
    "automatic external internal localhost minioadmin administrator"
)

# These are matched at a name's end, so that --max-tokens, --tokenizer and --password-file stay readable.
_SECRET_ENDINGS = (
    *("token", "secret", "password", "passwd", "passphrase", "credential", "credentials", "jwt", "cookie"),
    *("apikey", "api_key", "access_key", "secret_key", "private_key", "account_key", "auth_key"),
    *("wandb_key", "openai_key", "anthropic_key", "license_key", "client_key", "master_key", "encryption_key"),
    *("accesskey", "secretkey", "accountkey", "sshpass", "dbpass", "pgpass", "webhook", "webhook_url"),
    "jobtape_notify",
    *("_pass", "_pwd", "_auth", "_sig", "signature", "authorization"),
)
_HARMLESS_NAMES = ("PWD", "signature", "--signature")  # On a cluster, a signature is a set of genes.
_MAYBE_SECRET_WORDS = {"KEY", "SECRET", "SECRETS", "TOKEN", "PASSWORD", "PAT"}
_TOKENIZER_ENDINGS = tuple(f"_{kind}_token" for kind in ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "stop"))
# For each program, what comes just before a password. A space is a break between words, and `...` is any more words.
_PASSWORD_OPTIONS = (
    ("curl", r"curl... (?:-[a-zA-Z]*u ?|--user(?:=| ))[^:\s\0]*:"),
    ("curl", r"curl... (?:-[a-zA-Z]*U ?|--proxy-user(?:=| ))[^:\s\0]*:"),
    ("curl", r"curl... (?:-b|--cookie) [^=\s\0]*="),
    ("wandb", r"wandb login(?: --\w+)* (?!-)"),
    ("mysql", r"mysql\w*... -p"),
    ("mariadb", r"mariadb[\w-]*... -p"),
    ("sshpass", r"sshpass(?: -[ve]| -P [^\s\0]+)* -p ?"),  # The `-p` of the ssh that follows is a port.
    ("login", r"(?:docker|podman|skopeo|oras|az|oc|remote|registry) login... -p ?"),
    ("redis-cli", r"redis-cli... -a "),
    ("mongo", r"mongo(?:sh|dump|restore|import|export)?... -p "),
    ("lftp", r"lftp... -u ?[^,\s\0]*,"),
    ("smbclient", r"smbclient... -U ?[^%\s\0]*%"),
)
_NAMED_URL = r"""[\w.-]+=["']?\w+://"""
_VALUE = r"""("[^"]*"|'[^']*'|[^\s"'&;,|)]+)"""


def useful_environment(environment: Mapping[str, str], scheduler_prefixes: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the variables that help to explain a failure, masked. All others stay off the tape."""
    names = _USEFUL_NAMES.split()
    secrets = _secret_values(environment)
    return {
        storable(name): MASK if _is_secret(name) else _mask(value, secrets)[:_MAX_VALUE_CHARS]
        for name, value in sorted(environment.items())
        if name in names or name.startswith(_USEFUL_PREFIXES + scheduler_prefixes)
    }


def mask_command(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    secrets, masked = _secret_values(environment), []
    words = _mask_passwords("\0".join(command), r"\0", r"[^\0]*", r"[^\0]+").split("\0")
    for before, word in zip(["", *command], words[: len(command)], strict=False):
        name, has_value, _ = word.partition("=")
        is_script = before.startswith("-") and before.endswith("c")  # It follows `-c`, as in `sh -c`.
        is_assignment = name.isidentifier() and not is_script
        is_flags = before.startswith("-") and "=" not in before and not word.startswith("--")
        if is_flags and (_is_secret(before) or (before == "--notify" and "://" in word)):
            masked.append(MASK)
        elif has_value and " " not in name and (name.startswith("-") or is_assignment) and _is_secret(name):
            masked.append(storable(f"{name}={MASK}"))
        elif before in ("--input", "--archive") and re.match(_NAMED_URL, word):
            masked.append(mask_source(_mask(word, secrets)))
        else:
            masked.append(_mask(word, secrets))
    return masked


def values_to_mask(command: Sequence[str], environment: Mapping[str, str]) -> tuple[bytes, ...]:
    """Returns the secrets in a command's variables and arguments, in each form that its output may hold."""
    # A value such as a URL, a connection string or Java's options may have a secret inside it.
    values = [value for name, value in environment.items() if "FUNC_" not in name and ("=" in value or ":" in value)]
    in_texts = hidden_values([*command, *values], [*mask_command(command, environment), *map(mask_url, values)])
    return tuple(dict.fromkeys([*_as_printed(_secret_values(environment)), *in_texts]))


def hidden_values(texts: Iterable[str], masked_texts: Iterable[str]) -> list[bytes]:
    """Returns what masking took out of some texts, in each form that output may hold."""
    parts = (part for pair in zip(texts, masked_texts, strict=False) for part in _hidden_parts(*pair))
    return list(_as_printed(part for part in parts if _is_distinctive(part)))


def secrets_in_script(script: str) -> list[bytes]:
    """Returns the secrets that a shell script spells out for variables and flags, in each form that output may hold."""
    given: list[tuple[str, str]] = []
    for line in filter(_may_hold_secret, script.replace("\\\n", " ").splitlines()):
        # In a comment, the word after a flag is prose.
        gap = "=" if line.lstrip().startswith("#") else r"(?:=|[ \t]++)"
        # A value is searched again, as in `--env A="b"`, unless it is so long that this would take quadratic time.
        pattern = rf"""(?<![\w-])(\w++(?==)|--[\w-]++){gap}(?!"?[$`-])(?={_VALUE})(?:[^\s"'&;,|)]{{100,}})?"""
        given += re.findall(pattern, line)
    return [secret for name, value in dict.fromkeys(given) for secret in values_to_mask([], {name: value.strip("\"'")})]


def secrets_in_setup(script: str) -> list[bytes]:
    """Returns the secrets in the shell lines that set a job up, in each form that output may hold."""
    return [*values_to_mask(["-c", script], {}), *_random_words(script)]


def _random_words(script: str) -> list[bytes]:
    """Returns the values that a script assigns and that look like keys, whatever their names."""
    return list(_as_printed(word for word in re.findall(r"""=["']?([\w+/=-]+)""", script) if _looks_random(word)))


def key_like_words(text: bytes) -> set[bytes]:
    """Returns the words that may be keys, for a text whose secrets are not known. Hashes are among them.

    A key goes from digits back to letters, as a name with a number at its end does not.
    """
    words = set(re.findall(rb"[A-Za-z0-9]{12,}", text))
    return {word for word in words if len(re.findall(rb"\d[A-Za-z]", word)) >= (1 if len(word) >= 20 else 2)}


def disguised_names(secrets: Iterable[bytes], environment: Mapping[str, str]) -> list[str]:
    """Returns the variables that hold a secret which only its value could find, since it does not look like a key."""

    def shows_itself(secret: bytes) -> bool:
        left = Masker(tuple(key_like_words(secret))).mask(secret).replace(b"*", b"")
        return len(left) < _MIN_SECRET_CHARS or any(Masker(()).find(secret))

    disguised = [os.fsdecode(secret) for secret in secrets if not shows_itself(secret)]
    return sorted(storable(name) for name, value in environment.items() if any(one in value for one in disguised))


def own_masker() -> Masker:
    """Returns a masker of this process's secrets, for the log of a job that most likely had the same ones."""
    return Masker(values_to_mask([], os.environ))


def mask_word(word: str, environment: Mapping[str, str]) -> str:
    """Masks one word of a command. Even the first may be a secret, such as `API_TOKEN=…`."""
    return mask_command([word], environment)[0]


def mask_table(
    columns: Sequence[str], rows: Sequence[list[str]], hidden: Collection[int], environment: Mapping[str, str]
) -> list[list[str]]:
    """Masks the secrets in a table's rows. `hidden` lists columns that are secret whatever their names."""
    secrets, whole = _secret_values(environment), "\n".join(map("\n".join, rows))
    hidden = {place for place, column in enumerate(columns) if place in hidden or _is_secret(column.lower())}
    if not hidden and _mask(whole, secrets) == whole:
        return list(rows)
    return [[MASK if place in hidden else _mask(value, secrets) for place, value in enumerate(row)] for row in rows]


def mask_filled(commands: Iterable[list[str]], rows: Sequence[list[str]]) -> list[list[str]]:
    """Masks the values that show as secrets only in their commands, as `me:PASSWORD` does after `curl -u`."""
    masked = []
    for command, row in zip(commands, rows, strict=True):
        if _may_hold_secret(" ".join(command)):
            for words in zip(command, mask_command(command, {}), strict=True):
                for part in filter(None, _hidden_parts(*words)):
                    row = [_without(part, value) for value in row]
        masked.append(row)
    return masked


def mask_url(text: str) -> str:
    return _mask(text, [])


def mask_source(source: str) -> str:
    """Hides the user, the password and the query values of an input's URL, since any of them may grant access."""
    scheme, is_url, rest = source.partition("://")
    if not is_url:
        return source
    # A password may have been typed with a bare / or ? in it, which then looks like a port that is no number.
    rest = re.sub(r"^(?:[^/?#]*|[^/?#:\[]*:(?!\d+/|\{).*)@", f"{MASK}@", rest, flags=re.DOTALL)
    address, has_query, query = rest.partition("?")
    fields = (field.partition("=") for field in query.split("&"))
    hidden = "&".join(f"{name}={MASK}" if value.strip("=") else MASK for name, _, value in fields)
    return f"{scheme}://{mask_url(address)}" + (f"?{hidden}" if has_query else "")


@functools.lru_cache(maxsize=1024)
def _is_secret(name: str) -> bool:
    """Whether a flag, a variable or a field has a secret's name. Names in capitals are judged more strictly."""
    if name.isupper() and (name.endswith("_KEY") or "SECRET" in name):
        return True
    folded = "_" + name.lower().replace("-", "_").replace(".", "_")
    is_harmless = name in _HARMLESS_NAMES or name.startswith(("--no-", "--no_")) or folded.endswith(_TOKENIZER_ENDINGS)
    return not is_harmless and folded.endswith(_SECRET_ENDINGS)


def _secret_values(environment: Mapping[str, str]) -> list[str]:
    """Returns the secret values, longest first. Under a doubtful name, such as SORT_KEY, they must look random."""
    values = (
        value
        for name, value in environment.items()
        if (name != "PWD" and _is_secret(name.lower()))
        or (not _MAYBE_SECRET_WORDS.isdisjoint(name.split("_")) and _looks_random(value))
    )
    urls = environment.get("JOBTAPE_NOTIFY", "").split()  # Each may be printed alone.
    return sorted(dict.fromkeys(filter(_is_distinctive, [*values, *urls])), key=len, reverse=True)


def _looks_random(value: str) -> bool:
    """Whether it has a long run of letters and digits that mixes them, and is neither a sentence nor a file's name."""
    runs = re.findall("[A-Za-z0-9]{12,}", value)
    is_mixed = any(not run.isalpha() and not run.isdigit() for run in runs)
    return is_mixed and not re.search(r" |\.[a-z]{1,7}$|^/.*/.*/", value)


def _may_hold_secret(command: str) -> bool:
    """Rules out most commands quickly, so that few need the full masking."""
    return "@" in command or bool(_hints().search(command.lower().replace("-", "_")))


@functools.cache
def _hints() -> re.Pattern[str]:
    hints = (*_SECRET_ENDINGS, "bearer", "_key", *(name.replace("-", "_") for name, _ in _PASSWORD_OPTIONS))
    return re.compile("|".join(dict.fromkeys(hints)))


def _without(secret: str, value: str) -> str:
    """Masks `secret` in `value`. A short secret must match more exactly, since it may occur by chance."""
    if value == secret or (len(value) >= _MIN_SECRET_CHARS and value in secret):
        return MASK
    return value.replace(secret, MASK) if len(secret) >= _MIN_SECRET_CHARS or value.endswith(f":{secret}") else value


def _is_distinctive(value: str) -> bool:
    """Whether a value is unlike ordinary output, which has small numbers, usual defaults and paths too."""
    is_short = len(value) < _MIN_SECRET_CHARS or len(set(value)) < 3 or (value.isdecimal() and len(value) < 12)
    is_path = value.startswith(("/", "./")) and "\0" not in value and os.path.lexists(value)
    return not (is_short or is_path or value.lower() in _COMMON_VALUES.split())


def _hidden_parts(text: str, masked: str) -> Iterator[str]:
    """Yields the parts of `text` that `masked` has replaced by MASK."""
    if MASK in masked:
        first, *between, last = masked.split(MASK)
        rest = storable(text).removeprefix(first).removesuffix(last)
        for kept in between:
            part, _, rest = rest.partition(kept) if kept else ("", "", rest)
            yield part.strip("\"'")
        yield rest.strip("\"'")


def _as_printed(values: Iterable[str]) -> Iterator[bytes]:
    """Yields each line of each value, in each of its spellings, in parts short enough for a Masker."""
    for line in (line.strip() for value in values for line in value.splitlines()):
        for data in map(os.fsencode, _spellings(line)) if len(line) >= _MIN_SECRET_CHARS else ():
            ends = [*range(REACH_BYTES, len(data), REACH_BYTES), len(data)]
            yield from (data[max(0, end - REACH_BYTES) : end] for end in ends)


def _spellings(text: str) -> list[str]:
    """Returns the text as it is, and as JSON, a URL, Python and bash (`export -p`, `%q`, `set -x`) quote it."""
    if re.fullmatch(r"[\w.-]*", text, re.ASCII):
        return [text]
    import json
    from urllib.parse import quote, unquote

    in_urls = (quote(os.fsencode(text), safe=""), unquote(text, errors="surrogateescape"))
    in_bash = (
        re.sub(r'([$"`\\])', r"\\\1", text),
        re.sub(r"([^\w.:/@%+=~#-])", r"\\\1", text),
        text.replace("'", r"'\''"),
    )
    spellings = (text, json.dumps(text)[1:-1], repr(text)[1:-1], *in_urls, *in_bash)
    return [one for one in dict.fromkeys(spellings) if len(one) >= _MIN_SECRET_CHARS and "\n" not in one]


def _mask_passwords(text: str, gap: str, word: str, value: str) -> str:
    """Masks the password options of known programs. `gap`, `word` and `value` are patterns for `text`'s parts."""
    for name, option in _PASSWORD_OPTIONS:
        if name in text:
            before = option.replace("...", f"(?: {word})*?").replace(" ", f"(?:{gap})")
            text = re.sub(rf"(?<![\w.-])({before}){value}", rf"\1{MASK}", text)
    return text


def _mask(text: str, secrets: list[str]) -> str:
    """Masks within text such as a shell script. Each pattern is compiled only if it could match."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    if "://" in text:
        if "--input" in text or "--archive" in text:  # A recorded script may call jobtape itself.
            option = rf"""--(?:input|archive)[=\s]+["']?{_NAMED_URL}[^\s"']+"""
            text = re.sub(option, lambda match: mask_source(match[0]), text)
        if "@" in text:
            text = re.sub(r"(://[^/\s:@]*:)[^/\s]*@", rf"\1{MASK}@", text)
            text = re.sub(r"(https?://)[^/\s:@]{20,}@", rf"\1{MASK}@", text)
    text = replace_tokens(storable(text), MASK)
    text = _mask_passwords(text, r"(?:[\t\x20]|\\\n)++", r"""(?:"[^"]*"|'[^']*'|[^\s"'&;|\\])++""", _VALUE)
    folded = text.lower().replace("-", "_")
    if ("=" in text or ":" in text or " " in text) and any(
        ending.lstrip("_") in folded for ending in (*_SECRET_ENDINGS, "bearer", "key")
    ):
        text = re.sub(r"(?i)\b((?:bearer|authorization:\s*\w+)\s+)[\w.~+/=-]+", rf"\1{MASK}", text)
        for separator in (r"""["']?\s*[=:]\s*""", r"\s+"):
            name = r"[\w.-]+" if "=" in separator else r"--?\w[\w.-]*"
            text = _mask_named(rf"(?<![\w.-])({name}){separator}", text)
    return text


def _mask_named(name_pattern: str, text: str) -> str:
    """Masks the value after each secret name that `name_pattern` finds."""
    for name in reversed(list(re.finditer(name_pattern, text))):
        if _is_secret(name[1]) and (value := re.compile(_VALUE).match(text, name.end())):
            text = text[: value.start()] + MASK + text[value.end() :]
    return text
