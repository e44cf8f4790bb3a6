"""A table runs exactly its rows, or is refused with the line."""

import csv
import io
import os
import random

import msgspec
import pytest

from jobtape import InvalidArgument
from jobtape._base.settings import Settings
from jobtape._batch.commands.table import read_table
from jobtape._batch.commands.template import Template, TemplateValues
from jobtape._format import keys
from jobtape._store.backends.connect import backend_for

COUNTS = "sample,reads,depth\ns1,a.fq,10\ns2,b.fq,20\ns3,c.fq,30\n"
PLAIN = "Sample ID,reads\nliver,a b.fq\nrénal,007\n"


def table(tmp_path, data, template="{sample_id} {reads}", all_rows=False):
    (tmp_path / "t").write_bytes(data if isinstance(data, bytes) else data.encode())
    found = read_table(str(tmp_path / "t"), [template], all_rows=all_rows)
    return [Template(template, found.columns, has_escapes=True).fill(TemplateValues(1, row)) for row in found.rows]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").rstrip(),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\n\n,\n"),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace("Sample ID,reads", '" SAMPLE-ID ","Reads"'),
        "#" + PLAIN,
        "Samples, as of May\n\n" + PLAIN,
        "reads\n" + PLAIN,
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace("rénal", "Sample ID,reads\nrénal"),
        "reads;note;Sample ID\na b.fq;1,5 or 2,5;liver\n007;;rénal\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, data):
    assert table(tmp_path, data) == ["liver a b.fq", "rénal 007"]


@pytest.mark.parametrize("template", ["{}", "{sample}"])
@pytest.mark.parametrize("wrapped", ["sep=,\n{}", "```csv\n{}```\n"])
def test_what_wraps_a_table_of_one_column_is_no_row(tmp_path, wrapped, template):
    assert table(tmp_path, wrapped.format("sample\nliver\ns3\n"), template) == ["liver", "s3"]


@pytest.mark.parametrize(
    ("header", "template", "filled"),
    [
        ("fq,n", "{fq} {fq.} {fq/} {FQ/.} {{fq/.}}", "d/a.fq d/a a.fq a {fq/.}"),
        ("Size (MB),n", "{size_mb/} {size (mb).}", "a.fq d/a"),
        ("fq,fq.", "{fq} {fq.} {FQ.} {fq..}", "d/a.fq 1.5 1.5 1"),
        ("CD4+,CD4-", "{CD4+} {CD4-} {CD4+/}", "d/a.fq 1.5 a.fq"),
        ("CD4+,CD4-", "{CD4+}", "d/a.fq"),
        ("N,n", "{N} {n} {N/.} {n++} {n--} {n,m}", "d/a.fq 1.5 a {n++} {n--} {n,m}"),
    ],
)
def test_an_exact_name_wins_and_an_ending_cuts_the_cell(tmp_path, header, template, filled):
    assert table(tmp_path, f"{header}\nd/a.fq,1.5\n", template) == [filled]


@pytest.mark.parametrize("ending", ["//", "..", "./", "/..", "%", "-", "%.*", "%.gz", "##*/", ":", ". "])
def test_any_other_ending_is_refused(tmp_path, ending):
    with pytest.raises(InvalidArgument, match=r"cut only by {reads\.}"):
        table(tmp_path, PLAIN, f"{{reads{ending}}}")
    assert table(tmp_path, PLAIN, f"{{reads}} {{{{reads{ending}}}}}")[1] == f"007 {{reads{ending}}}"


def test_a_cut_cell_does_not_overwrite_the_input(jt):
    (jt.folder / "a.fq").write_text("b\na\n")
    jt("map", "--table", "-", "--name", "{fq.}", "--shell", "--", "sort {fq} > {fq/.}", input=b"fq\na.fq\n")
    assert [(jt.folder / name).read_text() for name in ("a.fq", "a")] == ["b\na\n", "a\nb\n"]


def test_quoted_cells_keep_what_is_in_them(tmp_path):
    assert table(tmp_path, 'x\r\n"a,""b""\r\nc"\r\n', "{}") == ['a,"b"\nc']


@pytest.mark.parametrize(
    ("data", "template", "words"),
    [
        (PLAIN, "{smaple}", "did you mean {Sample ID}?"),
        ("sample name\na\n", "{sample}", "did you mean {sample name}?"),
        ("Title\nfq,n\na.gz,1\n", "{fq%.gz}", "cut only by"),
        (PLAIN, "echo", "it has {Sample ID}, {reads}"),
        (PLAIN, "{}", "several columns"),
        (PLAIN + "total\n", "{reads}", "line 4"),
        (PLAIN + "a,b,c\n", "{reads}", "more cells"),
        ("a,a\n1,2\n", "{a}", "two columns"),
        ("CD4+,CD4-\n1,2\n", "{cd4}", "two columns"),
        ("CD4+,CD4-\n1,2\n", "echo", "it has {CD4+}, {CD4-}"),
        ("CD4-,n\n1,2\n", "{n} {CD4+}", "no column for {CD4+}"),
        (PLAIN, "{reads} {raeds/.}", "did you mean {reads}?"),
        ("a,x;a\n1,2;3\n", "{a}", "cannot tell"),
        ("a,b\n", "{a}", "no values"),
        ("", "{a}", "no values"),
        ("a\nx\0y\n", "{a}", "NUL"),
        (b"PK\x03\x04", "{a}", "save it as CSV"),
    ],
)
def test_a_table_that_is_unclear_is_refused(tmp_path, data, template, words):
    with pytest.raises(InvalidArgument) as raised:
        table(tmp_path, data, template)
    assert words in str(raised.value)


def test_a_cell_that_the_locale_cannot_write_is_refused(jt):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "locale" in jt.error("map", "--table", "-", "--", "echo", "{reads}", input=PLAIN.encode(), env=ascii_only)


@pytest.mark.parametrize("delimiter", ",\t;|")
@pytest.mark.parametrize(
    ("data", "line", "words"),
    [
        (COUNTS.replace("b.fq", '"cloudy'), 3, "quote"),
        (COUNTS.replace("b.fq", '"big" one'), 3, "quote"),
        (COUNTS.replace("30", '"30'), 4, "quote"),
        (COUNTS.replace("depth", '"depth'), 1, "quote"),
        (COUNTS.replace("a.fq", '"a').replace("c.fq", '"c"'), 2, "quote"),
        (COUNTS.replace("a.fq", '"a').replace("c.fq", 'c"'), 2, "lines 2 to 4"),
        (COUNTS.replace("20", '"').replace("30", '"'), 3, "lines 3 to 4"),
        (COUNTS.replace("s2", "#s2"), 3, "begins with #"),
        (COUNTS + "Total,,60\n", 5, "totals"),
        (COUNTS + "TOTAL:,3 files,60\n", 5, "totals"),
        (COUNTS + ",,60\n", 5, "totals"),
        (COUNTS + "Mean depth,,20\n", 5, "totals"),
        (COUNTS.replace("s3", "Subtotal,,30\ns3"), 4, "totals"),
        ("sample,depth\nliver,1\nlung,2\nTotal,3\n", 4, "totals"),
        ("sample\nliver\nlung\nTotal\n", 4, "totals"),
        (COUNTS + "Exported by Ann on 3 May\n", 5, "note"),
        ("sample,depth\nliver,1\nlung,2\nMean,1.5\n", 4, "totals"),
        ("sample,reads\nliver,l.fq\nExported by Ann, 3 May\n", 3, "note"),
        ("sample,tissue\nann,liver\n\ninstrument,runs\nnova,4\n", 4, "another section"),
        ("sample,reads\nliver,l.fq\nlung,u.fq\nrun,operator\nr1,Ann\n", 4, "another section"),
        (COUNTS + "END\n", 5, "note"),
        (COUNTS + "3 samples,,60\n", 5, "note"),
        ("sample,file\ns1,a.fq\ns2,b.fq\nEND,\n", 4, "note"),
        ("sample,file\ns1,a.fq\ns2,b.fq\nGenerated 2024-01-02,\n", 4, "note"),
        ("sample,file\ns1,a.fq\ns2,b.fq\nGenerated 2024-01-02,\nAnn,\n", 4, "note"),
        ("sample,n\nliver,10\nlung,20\nsum,30\n", 4, "totals"),
        ("sample,n\nliver,10\nlung,20\nmean,15\nmax,20\n", 4, "totals"),
        (COUNTS + "\nNote: s2 was thawed,,\n", 6, "note"),
        (COUNTS + "[Settings],,\nadapter,x,1\n", 5, "note"),
        ("sample\ns1\ns2\n\nMade by the core facility\n", 5, "note"),
        (COUNTS + "\nlane,operator,yield\n1,Ann,5\n", 6, "another section"),
        (COUNTS + "lane,operator,yield\n1,Ann,5\n", 5, "another section"),
        (COUNTS + "\nsample,tissue\ns1,liver\n", 6, "another header"),
        (COUNTS + "reads,sample,depth\nd.fq,s4,1\n", 5, "another header"),
        (COUNTS + "\nsample,reads,depth,lane\ns4,d.fq,1,1\n", 6, "second header"),
        (COUNTS.replace("s1", ",,(x)\ns1"), 2, "units"),
        (COUNTS.replace("s1", "id,path,fold\ns1"), 2, "units"),
        ("sample,mass\nname,mg\nliver,1\nlung,2\n", 2, "units"),
        ("s0,z.fq,5\n" + COUNTS, 1, "the header is line 2"),
        ("control,z.fq,\n\n" + COUNTS, 1, "the header is line 3"),
        ("liver,red\nsample,colour\nlung,pink\n", 1, "the header is line 2"),
        (COUNTS.replace("depth", "depth,").replace("20", "20,5"), 3, "beyond the last column"),
    ],
)
def test_a_line_that_may_be_no_row_is_refused(tmp_path, data, line, words, delimiter):
    with pytest.raises(InvalidArgument, match=f"line {line}: .*{words}"):
        table(tmp_path, data.replace(",", delimiter), "{sample}")


@pytest.mark.parametrize("data", ["a.fq\nb.fq\n", "s1\ns2\n", "1\n2\n", "My samples\n\nname\nliver\n"])
def test_a_first_line_that_may_be_no_header_is_refused(tmp_path, data):
    with pytest.raises(InvalidArgument, match=r"line 1: .*--each-line"):
        table(tmp_path, data, "{}")


@pytest.mark.parametrize(
    ("data", "samples"),
    [
        (COUNTS + "Total,t.fq,60\n", "s1 s2 s3 Total"),
        (COUNTS + "s4,,\n", "s1 s2 s3 s4"),
        (COUNTS + "control,,\n", "s1 s2 s3 control"),
        (COUNTS + "s4,d.fq\n", "s1 s2 s3 s4"),
        (COUNTS + "\ncontrol,d.fq,NA\n\ns5,e.fq,\n", "s1 s2 s3 control s5"),
        (COUNTS.replace("\n", "\n\n"), "s1 s2 s3"),
        (COUNTS.replace("b.fq", '5" disk'), "s1 s2 s3"),
        (COUNTS.replace("b.fq", '"one, two, three\nfour, five, six"'), "s1 s2 s3"),
        (COUNTS.replace("20", '"one\n\n# two, three, four"'), "s1 s2 s3"),
        (COUNTS.replace("s2", '"#12"'), "s1 #12 s3"),
        (COUNTS.replace("s2", '# "s2'), "s1 s3"),
        ("# sample, reads, depth\n" + COUNTS, "s1 s2 s3"),
        ('"Run 5\nOperator,Ann\n\n' + COUNTS, "s1 s2 s3"),
        (COUNTS + "\ufeff" + COUNTS.upper(), "s1 s2 s3 S1 S2 S3"),
        ("| sample | n |\n|---|---|\n| a | 1 |\n", "a"),
        ("sample,depth\nliver,10\nTotal,7\nlung,20\n", "liver Total lung"),
        ("sample,k\nmax,1\nmin,2\nmean,3\n", "max min mean"),
        ("sample,lr\nbase,auto\nfast,0.1\nslow,0.01\n", "base fast slow"),
        ("sample,role\na,control\nb,sample\n", "a b"),
        ("sample,note\na,\nb,was thawed twice in May\nc,\n", "a b c"),
        ("sample,colour\nann,red\n\nbob,blue\n", "ann bob"),
        ("sample,dose,unit\ncontrol,,\ns1,5,mg\n", "control s1"),
        ("sample,n\ns1,1\n\ncontrol,2\ns3,3\n", "s1 control s3"),
        ("sample\ncls\nmax\nmean\n", "cls max mean"),
        (",sample\n0,a\n1,b\n", "a b"),
    ],
)
def test_an_ordinary_table_runs(tmp_path, data, samples):
    assert table(tmp_path, data, "{sample}") == samples.split()


def test_a_last_line_that_alone_lacks_a_used_cell_is_in_doubt(tmp_path):
    with pytest.raises(InvalidArgument, match=r"line 5: .*no other row lacks 'reads'"):
        table(tmp_path, COUNTS + "checked,,\n", "{reads}")
    assert table(tmp_path, COUNTS + "s4,,1\n", "{reads}", all_rows=True)[3] == ""
    assert table(tmp_path, COUNTS + "s4,,1\ns5,,2\n", "{reads}")[3:] == ["", ""]
    assert table(tmp_path, COUNTS.replace("a.fq", "") + "s4,,1\n", "{reads}") == ["", "b.fq", "c.fq", ""]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('"sample" "n"\n"1" "s1" 5\n"2" "s2" 6\n', "spaces"),
        ('"sample"\n"1" "s1"\n"2" "s2"\n', "spaces"),
        ("sample n\n1 s1 5\n2 s2 6\n", "spaces"),
        ('"sample"\t"n"\n"1"\t"s1"\t5\n"2"\t"s2"\t6\n', "row names"),
        ("sample,n\nliver,s1,5\nlung,s2,6\n", "row names"),
    ],
)
def test_what_rs_write_table_leaves_is_refused_with_the_cause(tmp_path, data, cause):
    with pytest.raises(InvalidArgument, match=f"{cause}.*write.csv"):
        table(tmp_path, data, "{sample}")


def test_all_rows_runs_what_was_in_doubt_and_comments_are_counted(jt):
    data = b"colour,n\n#ff0000,1\n# not yet\nTotal,2\n"
    command = ("--dry-run", "--table", "-", "--", "echo", "{colour}")
    assert "--all-rows if the table is right (also in doubt: line 4)" in jt.error("map", *command, input=data)
    result = jt("map", "--all-rows", *command, input=data)
    assert result.stdout == b"echo '#ff0000'\necho Total\n"
    assert b"skipped 1 line" in result.stderr and b"(line 3)" in result.stderr
    assert "--table" in jt.error("map", "--all-rows", "--", "echo", ":::", "a")


def test_an_empty_cell_is_pointed_out(jt):
    result = jt("map", "--dry-run", "--table", "-", "--", "call", "{reads}", input=b"id,reads\na,1\nb,2\nc,\nd,4\n")
    assert result.stderr == b"jobtape: standard input: {reads} is empty for 1 task; the first is task 3\n"


@pytest.mark.slow
def test_a_clean_table_gives_its_rows_and_a_spoilt_one_gives_no_others(tmp_path):
    chance = random.Random(12)
    makers = [
        lambda: str(chance.randrange(1000)),
        lambda: f"run/{chance.randrange(99)}.fq",
        lambda: chance.choice(["liver", "rénal", "NA", ""]),
        lambda: chance.choice(["", "ok", 'a "b" c', "one, two; three", "first\nsecond, third", '5" disk']),
    ]
    for _ in range(400):
        delimiter, columns = chance.choice(",\t;|"), [makers[0], *chance.choices(makers, k=chance.randrange(4))]
        rows = [[f"s{number}", *(make() for make in columns)] for number in range(chance.randint(3, 8))]
        header, gap = ["sample", *(f"c{number}" for number in range(len(columns)))], [""] * (len(columns) - 1)
        style = {"delimiter": delimiter, "quoting": chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
        lines = []
        for row in (header, *rows):
            csv.writer(text := io.StringIO(), **style).writerow(row)
            lines.append(text.getvalue())
        (tmp_path / "t").write_text("".join(lines))
        assert read_table(str(tmp_path / "t"), ["{sample}"]).rows == rows, lines

        anywhere, end = chance.randint(1, len(lines)), len(lines)
        place, cells = chance.choice(
            [
                (anywhere, ["s9", '"cloudy', *gap]),
                (anywhere, ["#s9", "1", *gap]),
                (anywhere, ["# a comment"]),
                (anywhere, ["", "", *gap]),
                (anywhere, header),
                (end, ["Total", "99", *gap]),
                (end, ["Checked by Ann on Monday", "", *gap]),
                (end, ["\nlane", "yield", *gap]),
                (1, ["", "mg", *gap]),
                (0, ["s9", "1", *gap]),
                (0, ["Samples of May"]),
            ]
        )
        lines.insert(place, delimiter.join(cells) + "\n")
        (tmp_path / "t").write_text("".join(lines))
        try:
            found = read_table(str(tmp_path / "t"), ["{sample}"]).rows
        except InvalidArgument as error:
            assert f"line {''.join(lines[:place]).count(chr(10)) + 1 + cells[0].count(chr(10))}:" in str(error), lines
        else:
            assert found == rows and cells[0] != "s9", lines


@pytest.mark.parametrize(
    "arguments",
    [
        ["--", "touch", "{sample}-{raeds}"],
        ["--", "touch", "{raeds}"],
        ["--shell", "--", "cat {sample} | awk '{print}' > {raeds}"],
        ["--name", "{raeds}", "--", "touch", "{sample}"],
        ["--input", "x=/data/{raeds}", "--", "cat", "{x}", "{sample}"],
    ],
)
def test_a_word_that_is_no_column_is_refused(jt, arguments):
    error = jt.error("map", "--table", "-", *arguments, input=COUNTS.encode())
    assert "did you mean {reads}?" in error and "write {{raeds}}" in error


@pytest.mark.parametrize("word", ["{next}", "{Smaple ID}", "{#sample_id}", "{ sample_id }", "{sample.bam}"])
def test_what_else_reads_as_a_column(tmp_path, word):
    with pytest.raises(InvalidArgument, match="no column"):
        table(tmp_path, PLAIN, f"{{reads}} {word}")
    assert table(tmp_path, PLAIN, f"{{reads}} {{{word}}}")[1] == f"007 {word}"


@pytest.mark.parametrize(
    "text",
    [
        *('{"a": {"b": 1}}', "{{.Id}}", "{{json .Config}}", "{{range .Mounts}}{{.Source}}{{end}}", "{{ name }}"),
        *("A{2}", "A{2,3}", "{1..3}", "{a..z}", "{a,b}", "${x}", "${x:-y}", "{{2}}"),
        *("{print $1}", "{print NR}", "awk '/x/{next} {print}'"),
    ],
)
def test_other_braces_stay_as_typed(tmp_path, text):
    assert table(tmp_path, PLAIN, f"{text} {{reads}}")[1] == f"{text} 007"


def test_doubled_braces_give_single_ones_everywhere(jt):
    (jt.folder / "{x}s1").write_text("staged\n")
    script = 'echo {{sample}} {{{word}}} \'{"a":{"b":{depth}}}\'; cat {in}'
    options = ("--job", "j", "--name", "{{n}}{sample}", "--input", "in={{x}}{sample}", "--shell")
    jt("map", *options, "--table", "-", "--", script, input=b"sample,depth\ns1,10\n")
    assert jt("logs", "j").stdout == b'{sample} {{word}} {"a":{"b":10}}\nstaged\n'
    assert "echo {sample} {{word}}" in jt.attempt("j")["command"][5]


def test_without_a_table_doubled_braces_stay(jt):
    assert jt("map", "--dry-run", "--", "echo", "{{a}}{b}", ":::", "x").stdout == b"echo '{{a}}{b}' x\n"


@pytest.mark.slow
def test_a_batch_that_was_stored_without_escapes_keeps_its_commands(jt):
    jt("map", "--job", "j", "--table", "-", "--", "false", "{sample}", input=b"sample\ns1\n", status=1)
    backend, words = backend_for(Settings().location()), ["echo", "{{sample}}", "{{word}}", "{word}", "{sample//}"]
    stored = msgspec.msgpack.decode(backend.get(keys.private(keys.key_of("j"), "manifest")))
    del stored["has_escapes"]
    stored |= {"words": [word.encode() for word in words], "shown_words": words}
    backend.put(keys.private(keys.key_of("j"), "manifest"), [msgspec.msgpack.encode(stored)])
    jt("redo", "j", env=os.environ | {"JOBTAPE_KEY_FILE": "another-key"})
    assert jt("logs", "j").stdout == b"{s1} {{word}} {word} s1\n"
    assert Template("{fq/.} {N}", ["fq", "N", "n"]).fill(TemplateValues(1, ["d/a.fq", "1", "2"])) == "d/a.fq 2"
