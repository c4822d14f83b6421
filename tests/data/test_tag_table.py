import csv
import io
import json

import openpyxl
import pytest
from openpyxl.styles import Font

from micl.data.summary import summarize_dataset
from micl.data.tag_sources import TagTable
from micl.errors import InputError
from tests.data.image_files import format_tags, write_images

EXPECTED = {"000012.jpg": "cat", "NA.png": "cat dog", "trip/image (1), copy.JPG": "dog", "é.jpg": ""}
QUOTED_NAME = '"trip/image (1), copy.JPG"'
CLEAN = f"image,tags\n000012.jpg,cat\nNA.png,cat;dog\n{QUOTED_NAME},dog\né.jpg,\n"
WIDE = f"image,cat,dog\n000012.jpg,1,0\nNA.png,1,1\n{QUOTED_NAME},0,1\né.jpg,0,0\n"
ROWS = [["image", "tags"], [12, "cat"], ["NA", "cat;dog"], [QUOTED_NAME.strip('"'), "dog"], ["é.jpg", None]]


def format_table(delimiter, joined_tags="cat;dog"):
    rows = [ROWS[0], ["000012.jpg", "cat"], ["NA.png", joined_tags], [QUOTED_NAME, "dog"], ["é.jpg", ""]]
    return "".join(delimiter.join(row) + "\n" for row in rows)


def format_rows(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def format_cells(format_tags):
    return format_rows([ROWS[0], *([name, format_tags(tags.split())] for name, tags in EXPECTED.items())])


def format_label_studio_export(heading, format_tags):
    header = ["annotation_id", "annotator", heading, "created_at", "id", "image", "lead_time"]
    names = ["000012.jpg", "NA.png", "image_1_copy.JPG", "%C3%A9.jpg"]
    rows = [
        [
            n,
            1,
            format_tags(tags.split()) if tags else "",
            "2024-01-01",
            n,
            f"/data/upload/3/0a1b2c0{n}-{name}",
            2.5,
        ]
        for n, (name, tags) in enumerate(zip(names, EXPECTED.values(), strict=True))
    ]
    return format_rows([header, *rows])


def format_confidences(header, present, absent, extra=()):
    rows = [
        [name, "verification", label, present if label in tags else absent, *extra]
        for name, tags in EXPECTED.items()
        for label in ("cat", "dog")
    ]
    return format_rows([header.split(","), *rows])


MIXED = "image,category,cat,dog\nNA.png,indoor,1,0\né.jpg,outdoor,0,1\n"
EQUIVALENT_TABLES = {
    "clean": CLEAN,
    "a BOM": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": format_table("\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": format_table(";", '"cat;dog"'),
    "semicolons unquoted": format_table(";"),
    "tabs": format_table("\t"),
    "spaces after commas": format_table(", ", "cat; dog"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title rows": "sep=,\nPhotos; by me\nName,Ann\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,\n\n"),
    "a repeated header": CLEAN + "\ufeffimage,tags\n",
    "capitals and spaces": CLEAN.replace("image,tags", " Image ,TAGS").replace("cat;dog", "Cat;dog ;cat "),
    "Windows paths": CLEAN.replace("trip/", "C:\\Users\\me\\photos\\trip\\"),
    "names without suffixes": CLEAN.replace(".jpg", "").replace(".png", ""),
    "leading zeros lost": CLEAN.replace("000012.jpg", "12"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "a row per tag": CLEAN.replace("cat;dog", "cat") + "NA.png,dog\nNA.png,\n",
    "tags joined by commas": CLEAN.replace("cat;dog", '"cat, dog"'),
    "tags on lines": CLEAN.replace("cat;dog", '"cat\ndog"'),
    "lists from pandas": CLEAN.replace("cat;dog", "\"['cat', 'dog']\"").replace("é.jpg,", "é.jpg,[]"),
    "none for empty": CLEAN.replace("é.jpg,", "é.jpg,None"),
    "no comma for empty": CLEAN.replace("é.jpg,", "é.jpg"),
    "numbered tag columns": CLEAN.replace("tags", "tag 1,tag 2").replace(";", ","),
    "other columns": f"id,label,notes,File name\n1,cat,x,12\n2,cat;dog,,NA\n3,dog,,{QUOTED_NAME}\n4,,,é.jpg",
    "a column per class": WIDE,
    "booleans": WIDE.replace(",1", ",TRUE").replace(",0", ",FALSE"),
    "check marks": WIDE.replace(",1", ",x").replace(",0", ","),
    "floats": WIDE.replace(",1", ",1.0").replace(",0", ",0.0"),
    "exponents": WIDE.replace(",1", ",1.00E+00").replace(",0", ",0.00E+00"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "a period and full-width letters": CLEAN + "NA.png,cat.\nNA.png,\uff44og\n",
    "empty for no class": CLEAN.replace("é.jpg,", "é.jpg,Empty"),
    "a dash for no class": CLEAN.replace("é.jpg,", "é.jpg,-"),
    "an empty column among flags": WIDE.replace("dog\n", "dog,empty\n").replace("0,0\n", "0,0,1\n"),
    "brackets": format_cells(lambda tags: f"[{';'.join(tags)}]"),
    "brackets and commas": format_cells(lambda tags: f"[{', '.join(tags)}]"),
    "brackets around each tag": format_cells(lambda tags: "".join(f"[{tag}]" for tag in tags)),
    "full-width brackets": format_cells(lambda tags: f"【{'、'.join(tags)}】"),
    "PostgreSQL arrays": format_cells(lambda tags: f"{{{','.join(tags)}}}"),
    "JSON lists": format_cells(lambda tags: json.dumps(tags).replace("c", "\\u0063")),
    "Python tuples": format_cells(lambda tags: repr(tuple(tags))),
    "Python sets": format_cells(lambda tags: repr(set(tags))),
    "NumPy arrays": format_cells(lambda tags: repr(tags).replace(",", "")),
    "NumPy strings": format_cells(lambda tags: f"[{', '.join(f'np.str_({tag!r})' for tag in tags)}]"),
    "R vectors": CLEAN.replace("cat;dog", '"c(""cat"", ""dog"")"'),
    "quoted tags": format_cells(lambda tags: ", ".join(map(repr, tags))),
    **{f"tags joined by {mark}": format_cells(mark.join) for mark in "\uff1b\uff0c、\uff5c|"},
    "tag columns padded with NA": f"image,tag1,tag2\n12,cat,NA\nNA,cat,dog\n{QUOTED_NAME},dog,NA\né,none,NA",
    "a flag beside tags": CLEAN.replace("tags", "tags,favorite").replace("cat;dog", "cat;dog,1"),
    "a fastai table": CLEAN.replace("tags", "labels,is_valid").replace("cat;dog", "cat;dog,True"),
    "Open Images labels": format_confidences("ImageID,Source,LabelName,Confidence", 1, 0),
    "Open Images boxes": format_confidences(
        "ImageID,Source,LabelName,Confidence,XMin,IsOccluded", 1, 0, (0, 1)
    ),
    "scores": format_confidences("image,source,label,score", 0.9, "0,0"),
    "presence": format_confidences("image,source,label,present", "yes", "no"),
    "counts per tag": format_confidences("image,source,label,count", 3, 0),
    "Label Studio choices": format_label_studio_export(
        "choice", lambda tags: tags[0] if len(tags) == 1 else json.dumps({"choices": tags})
    ),
    "Label Studio rectangles": format_label_studio_export(
        "label", lambda tags: json.dumps([{"x": 1.5, "rectanglelabels": [tag]} for tag in tags])
    ),
    "flags and notes": WIDE.replace("dog\n", "dog,notes\n").replace("1,1\n", "1,1,both asleep\n"),
}
REFUSED_TABLES = {
    "no header": (CLEAN.partition("\n")[2], "no header"),
    "an empty file": ("", "no header"),
    "only a header": ("image,tags\n", "no rows"),
    "a legacy encoding": (CLEAN.encode("cp1252"), "data.encoding=cp1252"),
    "an unclosed quotation mark": (CLEAN + 'a.jpg,"cat\nb.jpg,dog\n', "line 6.*quotation"),
    "no image": (CLEAN + ",cat\n", "line 6.*empty"),
    "a comma in a tag": (CLEAN + 'NA.png,"cat, tabby"\n', "line 6.*one class or several"),
    "tags joined by a space": (CLEAN.replace(";", " "), "line 3.*one class or several"),
    "tags joined by and": (CLEAN.replace(";", " and "), "line 3.*one class or several"),
    "a note in no column": (CLEAN + "NA.png,cat,check this\n", "line 6.*no column"),
    "a spreadsheet's error": (CLEAN + "NA.png,#N/A\n", "line 6.*spreadsheet error"),
    "flags under label": ("image,label\nNA.png,1\né.jpg,0\n", "name the column after its class"),
    "two tag columns": ("image,label,category\nNA.png,cat,pets\n", "could both hold"),
    "an invalid flag": (WIDE + "NA.png,2,0\n", "line 6: 'cat' is '2'"),
    "counts": ("image,cat\nNA.png,3\né.jpg,0\n12,3\n", "line 2: 'cat' is '3'"),
    "no tag column": ("image,animal\nNA.png,cat\n", "no column is named 'tags'"),
    "a missing image": (CLEAN + "missing.jpg,cat\n", "missing.jpg does not exist"),
    "two directories for one image": ("image,tags\na/NA.png,cat\nb/NA.png,dog\n", "would both be NA.png"),
    "text beside flags": (MIXED, r"data.tag_columns=\[category\] or data.tag_columns=\[cat,dog\]"),
    "tags beside check marks": (
        MIXED.replace("category", "tags").replace("1", "x").replace("0", ""),
        "one reading",
    ),
    "presence of a species": ("image,species,present\nNA.png,cat,1\né.jpg,cat,0\n", "one reading"),
    "a flag per species": (format_confidences("image,source,species,seen", 1, 0), "one reading"),
    "a flag per tag": (format_confidences("image,source,tag,seen", 1, 0), "one reading"),
    "a percentage": ("image,label,confidence\nNA.png,cat,80\n", "line 2.*data.min_confidence"),
    "a JSON object": (format_cells(lambda tags: '{"cat": 1}'), "line 2.*no 'choices'"),
    "too many classes": ("image,tags\n" + "".join(f"NA.png,c{n}\n" for n in range(1001)), "limit of 1,000"),
}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    names = [*EXPECTED, "unlisted.jpg", *(f"tile{n}.png" for n in range(6))]
    return write_images(tmp_path_factory.mktemp("images"), names)


@pytest.fixture
def make_source(image_directory, tmp_path):
    def write_table(content, **overrides):
        if isinstance(content, openpyxl.Workbook):
            content.save(path := tmp_path / "tags.xlsx")
        else:
            path = tmp_path / "tags.csv"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return TagTable(root=image_directory, tags=path, **overrides)

    return write_table


@pytest.fixture
def read_tags(make_source):
    return lambda content, **overrides: format_tags(make_source(content, **overrides).training())


def make_workbook(*sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    return workbook


def format_tile_table(cells):
    return format_rows([ROWS[0], *([f"tile{n}", cell] for n, cell in enumerate(cells))])


@pytest.mark.parametrize("variant", EQUIVALENT_TABLES)
def test_table_variant_gives_the_tags_of_the_clean_table(read_tags, variant):
    assert list(read_tags(EQUIVALENT_TABLES[variant]).items()) == list(EXPECTED.items())


@pytest.mark.parametrize("variant", REFUSED_TABLES)
def test_ambiguous_or_invalid_table_is_refused_with_the_cause(read_tags, variant):
    content, message = REFUSED_TABLES[variant]
    with pytest.raises(InputError, match=message):
        read_tags(content)


def test_config_keys_in_error_messages_resolve_the_ambiguity(read_tags):
    assert read_tags(CLEAN.encode("cp1252"), encoding="cp1252") == EXPECTED
    assert read_tags(CLEAN.replace(";", " "), separator=" ") == EXPECTED
    assert read_tags('image,tags\nNA.png,"cat, tabby"', separator=";") == {"NA.png": "cat, tabby"}
    assert read_tags(MIXED, tag_columns="Category") == {"NA.png": "indoor", "é.jpg": "outdoor"}
    assert read_tags(MIXED, tag_columns=("cat", "dog")) == {"NA.png": "cat", "é.jpg": "dog"}
    assert (
        read_tags(CLEAN.replace("image,tags", "照片,物种"), image_column="照片", tag_columns="物种")
        == EXPECTED
    )
    assert read_tags(format_confidences("image,source,label,conf", 80, 0), min_confidence=50) == EXPECTED
    assert read_tags("image,label,score\nNA.png,cat,good\n", min_confidence=0) == {"NA.png": "cat"}


def test_unknown_tag_column_is_refused_with_the_headings(read_tags):
    with pytest.raises(InputError, match=r"names 'cow'.*category, cat, dog"):
        read_tags(MIXED, tag_columns=("cat", "cow"))


@pytest.mark.parametrize(
    ("cells", "class_count"),
    [
        (["dry field", "dry field track", "wet field", "dry field pond", "fog", "wet field pond track"], 6),
        (["cat", "cat dog"], 2),
        (["cat dog", "dog owl", "cat owl"], 3),
        (["cat\u3000dog", "dog\u3000cat"], 2),
        (["3 17", "5"], 3),
    ],
)
def test_space_joined_tags_need_the_separator_key(make_source, cells, class_count):
    with pytest.raises(InputError, match=r"data\.separator=' '"):
        make_source(format_tile_table(cells)).training()
    assert len(make_source(format_tile_table(cells), separator=" ").training().classes) == class_count


@pytest.mark.parametrize(
    "cells",
    [
        ["dog", "hot dog", "bear", "teddy bear", "baseball bat", "baseball glove"],
        ["red fox", "gray fox", "red deer"],
        ["car", "car door;car"],
    ],
)
def test_multi_word_class_names_are_kept_whole(make_source, cells):
    expected = tuple(sorted(set(";".join(cells).split(";"))))
    assert make_source(format_tile_table(cells)).training().classes == expected


@pytest.mark.parametrize("name", ["007", "hot dog", "=1+1", "<script>", "../up", "猫", "cat (wild)", "it's"])
def test_class_name_is_preserved(read_tags, name):
    assert read_tags(f"image,tags\nNA.png,{name}\né.jpg,dog\n") == {"NA.png": name, "é.jpg": "dog"}


@pytest.mark.parametrize("marker", ["NA", "N/A", "nan", "NaN", "NULL", "?", "<NA>", "[nan]", "[null]"])
def test_missing_value_marker_makes_the_tags_unknown(read_tags, marker):
    assert read_tags(CLEAN.replace("é.jpg,", f"é.jpg,{marker}")) == EXPECTED | {"é.jpg": "cat? dog?"}


def test_missing_value_in_a_flag_column_is_unknown(read_tags):
    assert read_tags(WIDE.replace("é.jpg,0", "é.jpg,NaN")) == EXPECTED | {"é.jpg": "cat?"}


@pytest.mark.parametrize("name", ["NA", "empty"])
def test_reserved_name_is_a_class_if_requested(read_tags, name):
    assert read_tags(f"image,tags\nNA.png,{name}\né.jpg,\n", classes=(name,)) == {"NA.png": name, "é.jpg": ""}


def test_low_confidence_is_unknown(read_tags):
    assert (
        read_tags(format_confidences("image,source,label,confidence", 0.7, 0.2))["000012.jpg"] == "cat dog?"
    )


def test_blank_among_zeros_is_unknown_and_is_reported(make_source):
    source = make_source(WIDE.replace("é.jpg,0,0", "é.jpg,,?"))
    assert format_tags(source.training())["é.jpg"] == "cat? dog?"
    assert "line 5" in summarize_dataset(source)[-1]


def test_images_of_unselected_classes_are_negatives(read_tags):
    assert list(read_tags(CLEAN, classes=("Dog",)).values()) == ["", "dog", "dog", ""]


def test_workbook_is_read_from_the_sheet_with_the_table(read_tags):
    assert read_tags(make_workbook([["About these images"]], [["Pets"], [], *ROWS])) == EXPECTED


def test_merged_cell_applies_to_each_of_its_rows(read_tags):
    workbook = make_workbook([ROWS[0], ["NA", "cat"], ["é", None]])
    workbook.worksheets[1].merge_cells("B2:B3")
    assert read_tags(workbook) == {"NA.png": "cat", "é.jpg": "cat"}


@pytest.mark.parametrize("coordinate", ["B100000", "XFD2", "XFD1048576"])
def test_distant_formatted_cell_creates_no_cells_in_between(make_source, monkeypatch, coordinate):
    workbook = make_workbook(ROWS)
    workbook.worksheets[1][coordinate].font = Font(bold=True)
    source, cell_numbers, initialize_cell = (
        make_source(workbook),
        iter(range(100)),
        openpyxl.cell.Cell.__init__,
    )

    def count_cell(*args, **kwargs):
        assert next(cell_numbers, None) is not None, "more than 100 cells were created"
        initialize_cell(*args, **kwargs)

    monkeypatch.setattr(openpyxl.cell.Cell, "__init__", count_cell)
    assert format_tags(source.training()) == EXPECTED


@pytest.mark.parametrize(
    ("sheets", "message"), [([ROWS, ROWS], "both hold"), ([[*ROWS, ["NA", "=B2"]]], "row 6: a formula")]
)
def test_ambiguous_workbook_is_refused_with_the_cause(read_tags, sheets, message):
    with pytest.raises(InputError, match=message):
        read_tags(make_workbook(*sheets))


@pytest.mark.parametrize(("name", "message"), [("a.xlsx", "as a workbook"), ("a.xls", "Save the table as")])
def test_file_that_is_not_a_workbook_is_refused(image_directory, tmp_path, name, message):
    (tmp_path / name).write_text(CLEAN, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        TagTable(root=image_directory, tags=tmp_path / name).training()
