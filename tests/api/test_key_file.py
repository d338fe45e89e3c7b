"""The key file, as people type and save it."""

import pytest

from ktray.api.key_file import read_key_file
from ktray.errors import KtrayError

ANA, BEN = "sk-Zm9v_YmFy-0a1b2c", "c2Vjb25kK2tleS8xMjM0NQ=="
NOT_NAMED = [
    *("ben", "Ben Jones", "research-team-2025", "ben:", "ben: # to do", "ben: open sesame", "ben,sesame,since-May"),
    *(BEN, f"ben={BEN}", f"ben {BEN}", f"- ben: {BEN}", f'"ben": "{BEN}"'),
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "keys").write_bytes(text.encode(encoding))
        return read_key_file(str(tmp_path / "keys"))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "ana: ANA\nben: BEN\n",
        "ana:ANA\r\nben:BEN",
        "ana :\tANA\rben:   BEN\r",
        "# Keys\n\n  ana: ANA  # since May\n# cy: revoked\nben: BEN #2\n\n",
        "ana: ANA\nben: BEN\nana: ANA\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_named_keys_are_read_however_the_file_is_spaced_and_saved(read, text, encoding):
    assert read(text.replace("ANA", ANA).replace("BEN", BEN), encoding) == {ANA: "ana", BEN: "ben"}


@pytest.mark.parametrize(
    ("key", "is_warned"),
    [(ANA, False), (BEN, False), ("#hash", False), ('"quoted"', False), ("ana: sesame", True), ("two words", True)],
)
def test_a_file_of_one_line_is_one_key_whatever_it_holds(read, caplog, key, is_warned):
    assert read(f"\n {key}\r\n\n") == {key: ""}
    assert ("all of it is the key" in caplog.text) == is_warned
    assert key not in caplog.text


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f'"{BEN}"\nana: {ANA}\n', {BEN: "", ANA: "ana"}),
        (f"# one user so far\nana: {ANA}\n", {ANA: "ana"}),
        (f"ana: {ANA}\nana: {BEN}\n", {ANA: "ana", BEN: "ana"}),
        (
            f'"a: # b"\nJosé Núñez: {ANA}\njosé@example.org: {BEN}\n',
            {"a: # b": "", ANA: "José Núñez", BEN: "josé@example.org"},
        ),
    ],
)
def test_one_key_may_stay_unnamed_and_a_name_may_have_two(read, text, names):
    assert read(text) == names


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((line, "line 2 .* is not `NAME: KEY`") for line in NOT_NAMED),
        *((f"ben: {key}", "line 2 .* needs a key of 16") for key in ("null", "sesame1", '""', f'"{BEN}"', f"{BEN},")),
        ("ben: your-sesame-key-goes-here", "line 2 .* with a digit"),
        ("email: sesame1984@example.org", "line 2 .* needs a key"),
        ('"“sesame”"', "line 2 .* printable ASCII"),
        (f"ben: {ANA}", "line 2 .* repeats an earlier key"),
        ("sk-sesame: research-team-2025", "line 2 .* seems to begin with its key"),
        (f'"{BEN}"\n"sesame"', "line 3 .* second key without a name"),
    ],
)
def test_a_slip_is_refused_by_its_line_and_no_key_is_shown(read, line, cause):
    with pytest.raises(KtrayError, match=cause) as refusal:
        read(f"ana: {ANA}\n{line}\n")
    assert not any(secret in str(refusal.value) for secret in (ANA, BEN, "sesame"))


@pytest.mark.parametrize(
    "text",
    [
        "- name: ana\n  key: sk-aaa111\n- name: ben\n  key: sk-bbb222\n",
        f"name: ana\nkey: {ANA}\nname: ben\nkey: {BEN}\n",
        f"ana:\n  key: {ANA}\nben:\n  key: {BEN}\n",
        f"user,password\nana,{ANA}\n",
        f"user: password\nana: {ANA}\n",
        "Ana Smith,sk-a\nAna Jones,sk-b\n",
    ],
)
def test_a_table_or_a_list_of_records_is_refused(read, text):
    with pytest.raises(KtrayError, match="line 1 "):
        read(text)


@pytest.mark.parametrize("text", ["", "\n\n", "# ana\n# ben\n"])
def test_a_file_without_a_key_is_refused(read, text):
    with pytest.raises(KtrayError, match=r"must hold a key|holds no key"):
        read(text)
