"""Small made-up benchmarks, in the published formats and laid out as their downloads are."""

import base64
import gzip
import json
import zlib
from itertools import cycle, islice

import numpy as np
from PIL import Image
from scipy.io import savemat

TSV = "trainval_resnet101_faster_rcnn_genome_36.tsv"
HICO_VERBS = [f"verb_{number}" for number in range(117)]
HICO_OBJECTS = [f"thing_{number}" for number in range(80)]
# Each class's object and verb. An object's classes follow one another.
HICO_PAIRS = np.array([(index * 80 // 600, index % 117) for index in range(600)])
HICO_LABELS = [f"{HICO_VERBS[verb]}:{HICO_OBJECTS[thing]}" for thing, verb in HICO_PAIRS]

THINGS = ["kettle", "ladder", "goat", "violin", "barrel", "tractor", "lantern"]
COLOURS = ["red", "green", "purple", "gray"]
YES_NO = ["yes", "no"]
# The structural type, the global group, the last step, the question and its answers.
GQA_FORMS = [
    ("query", "color", ("query", "color"), "What color is the {} by the fence?", COLOURS),
    ("verify", None, ("exist", "?"), "Is a {} leaning on the shed?", YES_NO),
    ("query", "thing", ("query", "name"), "What stands behind the old {}?", THINGS),
    ("choose", "thing", ("choose name", "goat|barrel"), "Is the {} by a goat or barrel?", THINGS),
    ("logical", None, ("and", ""), "Is the {} both wet and rusty?", YES_NO),
]  # fmt: skip
# The last function of the program, the question and its answers.
CLEVR_FORMS = [
    ("greater_than", "Do the {} cubes outnumber the spheres behind the cylinder?", YES_NO),
    ("count", "How many {} things stand left of the shiny sphere?", ["0", "1", "2"]),
    ("equal_size", "Is the {} cube as large as the sphere that is in front of it?", YES_NO),
    ("query_color", "A cube is behind the {} sphere; what is its color?", COLOURS),
    ("exist", "Can you see a {} cylinder?", YES_NO),
    ("equal_integer", "Are there as many {} spheres as there are rubber cubes?", YES_NO),
    ("query_shape", "There is a tiny {} thing. What shape does it have?", ["cube", "sphere"]),
    ("less_than", "Are {} cylinders fewer than metal things?", YES_NO),
]
# The answer type, the question type, the question, and its answers in several spellings.
VQA_FORMS = [
    ("yes/no", "is the", "Is the {} wet?", ["yes", "no", "Yes.", "don't know", "dont know"]),
    ("number", "how many", "How many people watch the {}?", ["2", "two", "none", "1,000", "2.5"]),
    ("other", "what is", "What is on the {}?", ["t-shirt", "T shirt", "a hat", "hat", "ice/snow"]),
    ("other", "what color", "What color is the {}?", [*COLOURS, "red, green"]),
]


def read(path):
    return json.loads(
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    )


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def draw(paths, channels=3):
    """Noise that follows from each file's name."""
    for path in set(paths):
        rng = np.random.default_rng(zlib.crc32(path.name.encode()))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (30, 40, channels), np.uint8)).save(path)


def region_row(image, features):
    boxes = np.zeros((len(features), 4), "<f4")
    cells = [
        base64.b64encode(array.astype("<f4").tobytes()).decode() for array in (boxes, features)
    ]
    return "\t".join([str(image), "640", "480", str(len(features)), *cells]) + "\r\n"


def write_regions(path, images, shape=(3, 8)):
    """Returns each image's features."""
    features = {image: np.random.default_rng(image).random(shape, np.float32) for image in images}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(region_row(*pair) for pair in features.items()).encode())
    return features


def hico(folder, train=24, test=12):
    """An image is checked for the classes of two objects, and shows the first of them.

    The first image of each half shows classes 1, 2 and 3. Every tenth test image has no boxes.
    """
    rng, actions = np.random.default_rng(0), np.empty((600, 1), [("nname", "O"), ("vname", "O")])
    actions[:, 0] = [(HICO_OBJECTS[thing], HICO_VERBS[verb]) for thing, verb in HICO_PAIRS]
    # So few objects that most of their classes have several images.
    things = np.linspace(0, 79, max(3, test // 6), dtype=int)
    content = {"list_action": actions}
    for half, count in {"train": train, "test": test}.items():
        marks = np.full((count, 600), np.nan)
        for row, shown in zip(marks, cycle(things)):
            row[HICO_PAIRS[:, 0] == rng.choice(things)] = -1
            classes = np.flatnonzero(HICO_PAIRS[:, 0] == shown)
            row[classes] = rng.choice([1, 0, -1], len(classes), p=[0.2, 0.2, 0.6])
            row[rng.choice(classes)] = 1
        marks[0, HICO_PAIRS[:, 0] == 0] = -1
        marks[0, 1:4] = 1
        names = [f"HICO_{half}2015_{number + 1:08}.jpg" for number in range(count)]
        content |= {f"anno_{half}": marks.T, f"list_{half}": np.array(names, object)[:, None]}
        draw(folder / "images" / f"{half}2015" / name for name in names)
    savemat(folder / "anno.mat", content)

    empty = list(range(9, test, 10))
    shown = [np.flatnonzero(row == 1).tolist() * (n not in empty) for n, row in enumerate(marks)]
    boxes = {
        "annotation": list(map(_boxes, shown)),
        "filenames": names,
        "empty": empty,
        "objects": HICO_OBJECTS,
        "verbs": HICO_VERBS,
        "correspondence": [[index, *pair] for index, pair in enumerate(HICO_PAIRS.tolist())],
    }
    write(folder / "instances_test2015.json", boxes)
    return folder


def _boxes(classes):
    classes = classes + classes[:1]  # Two people may do the same.
    things, verbs = HICO_PAIRS[classes].T.tolist()
    places = [[2.0, 3.0, 20.0, 25.0]] * len(classes)
    return {"boxes_h": places, "boxes_o": places, "hoi": classes, "object": things, "verb": verbs}


def gqa(folder, count=12):
    """Each file has `count` questions of at most four steps, and a third as many longer ones."""
    rng = np.random.default_rng(1)
    lengths = [*islice(cycle([2, 3, 4]), count), *islice(cycle([5, 6]), count // 3)]
    for name, (key, image) in {"train_balanced": ("0", "9"), "val_balanced": ("2", "n")}.items():
        entries = {
            f"{key}{number:07}": _gqa_entry(rng, f"{image}{number // 2:05}", steps, form)
            for number, (steps, form) in enumerate(zip(lengths, cycle(GQA_FORMS)))
        }
        write(folder / "questions1.2" / f"{name}_questions.json", entries)
        draw(folder / "images" / f"{entry['imageId']}.jpg" for entry in entries.values())
    unanswered = {
        key: {name: entry[name] for name in ("imageId", "question")}
        for key, entry in islice(entries.items(), count)
    }
    write(folder / "questions1.2" / "submission_all_questions.json", unanswered)
    return folder


def _gqa_entry(rng, image, length, form):
    (structure, group, last, question, answers), thing = form, rng.choice(THINGS)
    steps = [("select", f"{thing} (7)"), *[("relate", "fence,near,s (8)")] * (length - 2), last]
    return {
        "answer": rng.choice(answers),
        "groups": {"global": group, "local": f"01-{thing}"},
        "imageId": image,
        "isBalanced": True,
        "question": question.format(thing),
        "semantic": [
            {"operation": operation, "argument": argument, "dependencies": [place - 1][:place]}
            for place, (operation, argument) in enumerate(steps)
        ],
        "types": {"structural": structure, "semantic": rng.choice(["attr", "obj", "rel"])},
    }


def cogent(folder):
    """Ten questions an image, which take `CLEVR_FORMS` in turn. Training has four images."""
    rng = np.random.default_rng(2)
    for part, images in {"trainA": 4, "valA": 1, "valB": 1, "testA": 1, "testB": 1}.items():
        entries = []
        for index, (last, question, answers) in enumerate(islice(cycle(CLEVR_FORMS), 10 * images)):
            entry = {
                "split": part,
                "image_index": index // 10,
                "image_filename": f"CLEVR_{part}_{index // 10:06}.png",
                "question_index": index,
                "question": question.format(rng.choice(COLOURS)),
            }
            if not part.startswith("test"):
                entry["answer"] = rng.choice(answers)
                entry["program"] = [
                    {"function": "scene", "inputs": [], "value_inputs": []},
                    {"function": last, "inputs": [0], "value_inputs": []},
                ]
            entries.append(entry)
        content = {"info": {"split": part}, "questions": entries}
        write(folder / "questions" / f"CLEVR_{part}_questions.json", content)
        draw((folder / "images" / part / entry["image_filename"] for entry in entries), channels=4)
    return folder


def vqa(folder, count=12, shape=(3, 8)):
    """VQA v2 and VQA-CP v2 side by side, as they share their features. Three questions an image."""
    rng, lists = np.random.default_rng(3), {"questions": [], "annotations": []}
    for number, (kind, start, question, answers) in enumerate(islice(cycle(VQA_FORMS), 2 * count)):
        image = 500_000 + number // 3
        ids = {"image_id": image, "question_id": 1000 * image + number % 3}
        # Where there is one to choose among, all ten agree.
        votes = rng.choice(rng.permutation(answers)[: rng.integers(1, 5)], 10)
        given = [
            {"answer": vote, "answer_confidence": "yes", "answer_id": place}
            for place, vote in enumerate(votes, 1)
        ]
        lists["questions"].append(ids | {"question": question.format(rng.choice(THINGS))})
        lists["annotations"].append(
            ids | {"answer_type": kind, "question_type": start, "answers": given}
        )

    parts = ["train2014"] * count + ["val2014"] * count
    for kind, entries in lists.items():
        prefix = "v2_OpenEnded_mscoco" if kind == "questions" else "v2_mscoco"
        for part, rows in {"train2014": entries[:count], "val2014": entries[count:]}.items():
            header = {"info": {"version": "2.0"}, "license": {}, "data_subtype": part}
            write(folder / f"{prefix}_{part}_{kind}.json", header | {kind: rows})
        marked = [entry | {"coco_split": part} for entry, part in zip(entries, parts, strict=True)]
        for split, rows in {"train": marked[::2], "test": marked[1::2]}.items():
            write(folder / f"vqacp_v2_{split}_{kind}.json", rows)
    write_regions(folder / "trainval_36" / TSV, [q["image_id"] for q in lists["questions"]], shape)

    unanswered = [{"image_id": 7, "question_id": 7000, "question": "Is it red?"}]
    write(folder / "v2_OpenEnded_mscoco_test2015_questions.json", {"questions": unanswered})
    write_regions(folder / "test2015_36" / TSV.replace("trainval", "test2015"), [7], shape)
    return folder
