"""The key file, as people type and save it."""

import pytest

from ktray.api.key_file import read_key_file
from ktray.errors import KtrayError

ANA, BEN = "sk-Zm9v_YmFy-1", "c2Vjb25kK2tleS8xMjM0NQ=="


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
        "ana=ANA\nben=BEN\n",
        "ana = ANA\nben = BEN\n",
        "ana ANA\nben   BEN\n",
        "ana\tANA\rben\tBEN\r",
        "name,key\nana,ANA\nben,BEN\n",
        '"User";"API key"\r\n"ana";"ANA"\r\n"ben";"BEN"\r\n',
        "# Keys\n\n  ana: ANA  # since May\n# cy: revoked\nben BEN #2\n\n",
        "export ana=\"ANA\"\nexport ben='BEN'\n",
        "---\n- ana: ANA\n- ben: BEN\n",
        '{\n  "ana": "ANA",\n  "ben": "BEN"\n}\n',
        "ana: ANA\nben: BEN\nana: ANA\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_named_keys_are_read_in_any_usual_form(read, text, encoding):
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
        (f"{BEN}\nana: {ANA}\n", {BEN: "", ANA: "ana"}),
        (f"# the server's key\n{BEN}\n", {BEN: ""}),
        (f"# one user so far\nana: {ANA}\n", {ANA: "ana"}),
        (f"ana: {ANA}\nana: {BEN}\n", {ANA: "ana", BEN: "ana"}),
        (
            '"a: b"\nJosé Núñez: "c # d"\ncy@example.org e:f=g\n',
            {"a: b": "", "c # d": "José Núñez", "e:f=g": "cy@example.org"},
        ),
    ],
)
def test_one_key_may_stay_unnamed_and_a_name_may_have_two(read, text, names):
    assert read(text) == names


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ben", "line 2 .* is not `NAME: KEY`"),
        ("the-research-department", "line 2 .* is not `NAME: KEY`"),
        ("Ben Smith", "line 2 .* is not `NAME: KEY`"),
        ("ben,sesame,since-May", "line 2 .* is not `NAME: KEY`"),
        ("ben:", "line 2 .* is not `NAME: KEY`"),
        ("ben=", "line 2 .* is not `NAME: KEY`"),
        ("ben: # to do", "line 2 .* is not `NAME: KEY`"),
        ("ben: open sesame", "needs quotes"),
        ('ben: ""', "line 2 .* must hold a key"),
        ("ben: “sesame”", "line 2 .* printable ASCII"),
        (f"ben: {ANA}", "line 2 .* repeats an earlier key"),
        ("sk-sesame: ben", "line 2 .* seems to begin with its key"),
        (f"{BEN}\nopen-sesame-12345678", "line 3 .* second key without a name"),
    ],
)
def test_a_slip_is_refused_by_its_line_and_no_key_is_shown(read, line, cause):
    with pytest.raises(KtrayError, match=cause) as refusal:
        read(f"ana: {ANA}\n{line}\n")
    assert not any(secret in str(refusal.value) for secret in (ANA, BEN, "sesame"))


@pytest.mark.parametrize("text", ["", "\n\n", "# ana\n# ben\n"])
def test_a_file_without_a_key_is_refused(read, text):
    with pytest.raises(KtrayError, match=r"must hold a key|holds no key"):
        read(text)
