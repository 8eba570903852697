"""The commands that list the profiles, and check them against others' cases."""

import argparse

from gemmlab.cli.flags import Command, names, one_device, print_table


def add_commands(command: Command) -> None:
    command("devices", _devices, "list the device profiles")

    add = command("conformance", _conformance, "run other projects' test cases on a device")
    add("--device", help="a profile's name, alias or file")
    add("--live", metavar="DEVICE", help="or a torch device, such as cuda:0")
    add("--suite", action="append", metavar="NAME[,NAME]", help="run only these suites")
    add("--full", action="store_true", help="compute every output, not a sample of the large cases")
    add("--seed", type=int, default=0, help="default: 0")
    add("--json", action="store_true", help="print JSON, not a table")

    add = command("validate", _validate, "replay GPU recordings, and count the results that match")
    add("folder", metavar="DIR", help="a folder in Khattak and Mikaitis's capture format")


def _devices(arguments: argparse.Namespace) -> int:
    from gemmlab.devices.registry import devices

    for row in devices().itertuples():
        print(f"{row.profile}: {row.title} (also {row.aliases})\n    {row.evidence}")
    return 0


def _conformance(arguments: argparse.Namespace) -> int:
    from gemmlab.studies.conformance import conformance

    table = conformance(
        one_device(arguments),
        suites=names(arguments.suite, "--suite"),
        sample_work=None if arguments.full else 2.5e9,
        seed=arguments.seed,
    )
    if arguments.json:
        print(table.to_json(orient="records", force_ascii=False, indent=1, double_precision=15))
        return 0 if table.as_expected.all() else 1
    shown = table.assign(
        used=[f"{share:.1%}" if share == share else "" for share in table.tolerance_used],
        verdict=table.verdict + table.as_expected.map({True: "", False: " (UNEXPECTED)"}),
    )
    columns = ["suite", "case", "shape", "format", "outputs", "verdict", "used", "blame", "note"]
    print_table(shown[columns])
    counts = ", ".join(f"{n} {verdict}" for verdict, n in table.verdict.value_counts().items())
    print(f"{table.device[0]}: {counts}; {(~table.as_expected).sum()} unexpected")
    return 0 if table.as_expected.all() else 1


def _validate(arguments: argparse.Namespace) -> int:
    from gemmlab.validation.captures import replay_captures

    table = replay_captures(arguments.folder)
    matches, results = table["matches"].sum(), table["results"].sum()
    shown = table.drop(columns="first_mismatch") if matches == results else table
    print(shown.to_string(index=False))
    print(f"{matches} of {results} results match bit for bit, in {len(table)} sets")
    return 0 if matches == results else 1
