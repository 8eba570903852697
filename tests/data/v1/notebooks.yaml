# The code cells of the notebooks that `gemmlab init` copied in the first release.
amax:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    seeds = [0, 1, 2]
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    runs = bool(devices[0].recipes) and any(
        name.startswith("float8") for name in formats or devices[0].formats
    )
    if not devices[0].recipes:
        nb.skip(
            f"The profile of the {nb.literal(devices[0].title)} has no scaled matmul, and so no amax."
        )
    elif not runs:
        nb.skip("The parameter `formats` leaves out FP8.")
  - |-
    STEPS, JUMP, DRIFT, HISTORY = 48, 100, 1.15, 16
    if runs:
        sweep = gl.studies.amax_sweep(devices, seeds=seeds)
        emulated = sweep[sweep.device == sweep.device[0]]
        e4m3 = emulated.output.iloc[0]
        loop = gl.studies.delayed_scaling(
            devices, steps=STEPS, jump=JUMP, drift=DRIFT, history=HISTORY, seed=seeds[0]
        )
        # A step is sound when its error is below e4m3's unit roundoff.
        loop["unsound"] = loop.normwise > 2.0**-4
        loop["last_unsound"] = loop.step.where(loop.unsound)
        outcome = loop.groupby(["signal", "margin", "feed"], sort=False).agg(
            clipped=("clipped", "mean"),
            unsound=("unsound", "sum"),
            last=("last_unsound", "max"),
            final_error=("normwise", "last"),
        )
        outcome["recovery"] = (
            (outcome["last"] + 1 - STEPS // 4).fillna(0).where(outcome["last"] != STEPS - 1)
        )
  - |-
    def recovery(margin: int, feed: str) -> str:
        steps = outcome.recovery["jump", margin, feed]
        return (
            "does not recover"
            if pd.isna(steps)
            else f"recovers in {steps:.0f} step{'s' * int(steps != 1)}"
        )


    if runs:
        affected = devices[0].profile.library.scaled_mm.amax == "output"
        status = (
            "This profile's library has that work-around."
            if affected
            else "This profile's library has a native amax, so this chapter is a what-if."
        )
        jumped = loop[(loop.signal == "jump") & (loop.step >= STEPS // 4)].amax.median()
        in_range = emulated[(emulated.output == e4m3) & (emulated.state == "in range")]
        nb.finding(
            f"{status} On {nb.literal(sweep.device[0])}, an amax read back from a {e4m3} output is "
            f"off by up to {nb.percent(in_range.from_native.abs().max())} while the output is in "
            f"range, against a bound of {nb.percent(in_range.bound.max(), 3)}; once the output "
            "saturates it says nothing of the true amax. "
            f"After a {JUMP}-fold jump in the signal, delayed scaling with a margin of one binade "
            f"{recovery(1, 'native')} with the native amax. With the work-around it "
            f"{recovery(1, 'work-around, divided')} if `scale_result` is divided back out, and "
            f"{recovery(1, 'work-around, as returned')} if not, though that last outcome depends on "
            f"the signal's size: here its amax jumps to about {nb.number(jumped)}. "
            f"With no margin, even the divided work-around {recovery(0, 'work-around, divided')}."
        )
  - |-
    if runs:
        nb.data(sweep, "amax")
        nb.not_run(sweep)
        sizes = sweep[sweep.state == "in range"].copy()
        ERRORS = ["native_error", "work_around_error", "from_native"]
        sizes[ERRORS] = sizes[ERRORS].abs()
        largest = (
            sizes.groupby(["device", "output", "bias"], sort=False)[[*ERRORS, "bound"]]
            .max()
            .reset_index()
        )
        nb.table(
            largest,
            "amax_in_range",
            "The largest relative error of each amax over the levels and seeds. The bound is on the "
            "work-around's distance from the native amax."
            + (" A live device shows no native amax." if live else ""),
            columns={
                "device": "device",
                "output": "output",
                "bias": ("bias", lambda given: "yes" if given else "no"),
                "native_error": "native from exact",
                "work_around_error": "work-around from exact",
                "from_native": "from native",
                "bound": "bound",
            },
            evidence=sweep,
        )
        checked = sizes.dropna(subset="from_native")
        nb.text(
            f"The bound holds in {(checked.from_native <= checked.bound).sum()} of {len(checked)} "
            "products."
        )
  - |-
    if runs:
        ratio = "amax read back, over the exact one"
        narrow = sweep[~sweep.output.isin(["bfloat16", "float32"]) & ~sweep.bias]
        nb.figure(
            gl.plots.curves(
                narrow.assign(**{ratio: narrow.work_around / narrow.exact}),
                x="level",
                y=ratio,
                line="output",
                log_y=False,
            ),
            "amax_range",
            "The work-around's amax, with `scale_result` divided out, against the level of the "
            "output. A curve ends where the amax is infinite.",
            evidence=sweep,
        )
        rows = emulated[emulated.output == e4m3]
        high, zero = rows.loc[rows.level.idxmax()], rows[rows.work_around == 0]
        nb.text(
            "A saturated FP8 output reads back as the format's largest value, however large the "
            "true amax is: at the highest level here, that is "
            f"{nb.percent(high.work_around / high.exact)} of it. A float16 output overflows to "
            "infinity instead. "
            f"At the other end the error grows through the subnormal range, and for {e4m3} the amax "
            f"was zero at the levels tried up to {nb.number(zero.level.max())}. Over all of the "
            "levels, the largest relative error of that output's native amax is "
            f"{nb.number(rows.native_error.abs().max())}."
        )
  - |-
    if runs:
        trials = gl.studies.amax_bias_case(devices)
        nb.data(trials, "amax_bias_case")
        counts = (
            trials.groupby(["device", "amax"], sort=False)
            .rise.value_counts(normalize=True)
            .sort_index(level="rise", sort_remaining=False)
        )
        nb.table(
            counts.rename("share").reset_index().sort_values("amax", kind="stable"),
            "amax_bias_case_summary",
            f"How far the bias raises amax, over {trials.seed.nunique()} random matrices.",
            columns={
                "device": "device",
                "amax": "amax",
                "rise": ("rise", "{:.9g}".format),
                "share": ("share of the matrices", nb.percent),
            },
            evidence=trials,
        )
        rises = trials[(trials.device == trials.device[0]) & (trials.amax == "work-around")].rise
        nb.text(
            f"With the work-around the emulated test fails for {nb.percent((rises != 4).mean())} of "
            "the matrices, and passes for the rest by luck."
        )
  - |-
    if runs:
        nb.text(
            f"An emulated loop of {STEPS} steps multiplies fresh 32×64×32 Gaussian operands into "
            f"{e4m3}. Each step's `scale_result` maps the largest of the last {HISTORY} amaxes to "
            "the format's largest value, or to half of it with a margin of one binade. "
            f"The signal either drifts up by {nb.percent(DRIFT - 1)} a step, or jumps {JUMP}-fold at "
            f"step {STEPS // 4}. The amaxes are native, or come from the work-around, with "
            "`scale_result` divided back out or left in as PyTorch returned it."
        )
        nb.data(loop, "delayed_scaling")
        share = "share of the outputs clipped"
        panels = loop.assign(
            case=loop.signal + ", margin " + loop.margin.astype(str), **{share: loop.clipped}
        )
        nb.figure(
            gl.plots.curves(
                panels, x="step", y=share, line="feed", panel="case", log_x=False, log_y=False
            ),
            "delayed_scaling",
            "The share of each step's outputs that are past the format's range, by the amax that "
            "feeds the scale.",
            evidence=loop,
        )
  - |-
    if runs:
        summary = outcome.reset_index()
        summary["after_jump"] = [
            ("never" if pd.isna(n) else f"{n:.0f}") if signal == "jump" else "–"
            for signal, n in zip(summary.signal, summary.recovery, strict=True)
        ]
        nb.table(
            summary,
            "delayed_scaling_summary",
            "The outcome of each loop. A step is unsound when its normwise error exceeds 6.25%, "
            f"e4m3's unit roundoff. *Never* means not within the loop's {STEPS} steps.",
            columns={
                "signal": "signal",
                "margin": "margin",
                "feed": "amax",
                "clipped": ("values clipped", nb.percent),
                "unsound": "unsound steps",
                "after_jump": "steps to recover",
                "final_error": ("last error", nb.percent),
            },
            evidence=loop,
        )
        quiet = gl.studies.delayed_scaling(
            devices,
            steps=STEPS,
            jump=JUMP,
            history=HISTORY,
            amplitude=1 / 16,
            margins=[1],
            seed=seeds[0],
        )
        lucky = quiet[(quiet.signal == "jump") & (quiet.feed == "work-around, as returned")]
        nb.text(
            "A saturated output reads back as the largest value. Divided by `scale_result`, that is "
            "the old amax times the margin's factor, so the scale catches up by that factor a step, "
            "and without a margin not at all. "
            "Left undivided, the amax is in the wrong units and can never exceed the format's "
            "largest value, so the scale stops following the signal. It then clips only once the "
            "signal outgrows the format: "
            "with a signal 16 times smaller and a margin of one binade, the same jump gives "
            f"{(lucky.normwise > 2.0**-4).sum()} unsound steps."
        )
comparison:
  parameters: |-
    compared = ["a100", "h100", "mi300"]
    lengths = [16, 128, 1024, 8192]
    length = 4096
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = [gl.device(name) for name in compared]
    sweep = gl.studies.side_by_side(devices, lengths=lengths, seeds=seeds, size=size)
    classes = gl.studies.agreement(devices, length=length, seed=seeds[0], size=size)
    runs = len(sweep) > 0
    if not runs:
        nb.skip("None of these profiles has tf32, bfloat16, float16 or e4m3.")
  - |-
    if runs:
        longest = max(lengths)
        sweep["profile"] = sweep.device.str.removesuffix(" (emulated)")
        last = sweep[sweep.k == longest]
        medians = last.groupby(["format", "input", "profile"], sort=False).normwise.median()
        sentences = []
        for fmt, errors in medians.xs("positive", level="input").groupby("format", sort=False):
            errors = errors.droplevel("format")
            least, most = (
                nb.join(map(nb.literal, errors.index[errors == x]))
                for x in (errors.min(), errors.max())
            )
            spread = f"from {nb.number(errors.min())} ({least}) to {nb.number(errors.max())} ({most})"
            alike = f"{nb.number(errors.min())} ({least})"
            sentences.append(f"in {fmt}, {alike if least == most else spread}")
        nb.finding(
            f"On positive data at $K$ = {longest}, summed as one chain, the emulated accumulators' "
            f"normwise errors are: {'; '.join(sentences)}."
        )
  - |-
    units = pd.concat(gl.studies.units(d).assign(profile=d.name) for d in devices)
    matrix = units[(units.scales == "") & (units.accumulator == "fp32")]
    matrix = matrix.assign(formats=matrix.formats.str.split(", ")).explode("formats")
    matrix = matrix[matrix.formats.isin(["tf32", "bf16", "fp16", "e4m3", "e4m3fnuz"])]
    shown = ["profile", "rule", "block", "alignment_bits", "result_bits", "evidence"]
    matrix = matrix.drop_duplicates(["profile", "formats"]).astype({"alignment_bits": float})
    matrix = matrix.groupby(shown, sort=False, dropna=False).formats.agg(", ".join).reset_index()
    nb.table(
        matrix,
        "compared_units",
        "The units that libraries use, with a float32 accumulator.",
        columns={name: name for name in ("profile", "formats", "rule", "block")}
        | {"alignment_bits": ("alignment", lambda bits: nb.number(bits, decimals=0))}
        | {"result_bits": "result", "evidence": "evidence"},
    )
    for device in devices:
        for mode in device.profile.library.modes:
            if mode.default:
                nb.text(
                    f"The library of {nb.literal(device.name)} first rounds {nb.join(mode.formats)} "
                    f"operands to {mode.to} ({mode.evidence})."
                )
  - |-
    if runs:
        nb.data(sweep, "side_by_side")
        for family, rows in sweep.groupby("input", sort=False):
            nb.figure(
                gl.plots.curves(
                    rows.drop(columns="device"),
                    x="k",
                    y="normwise",
                    line="profile",
                    panel="format",
                    share_y=False,
                ),
                f"side_by_side_{family.lower()}",
                f"The normwise error of the float32 accumulator on {family} data. Each panel has its "
                "own scale, and shows the profiles that have its format; those with one unit overlap.",
                evidence=rows,
            )
  - |-
    if runs:
        bias = last[last.input == "positive"].groupby(["profile", "format"], sort=False).bias.median()
        formats = list(last.format.unique())
        nb.table(
            bias.unstack()[formats].reset_index(),
            "side_by_side_bias",
            f"The mean relative error on positive data at $K$ = {longest}, as the median over the "
            "seeds. A dash means that the profile lacks the format.",
            columns={name: name for name in ("profile", *formats)},
            evidence=last,
        )
  - |-
    if runs:
        nb.data(classes, "agreement")
        groups = classes.groupby(["format", "output", "same_as"], sort=False)
        nb.table(
            groups.agg(
                profiles=("profile", ", ".join), share=("differing_share", "first")
            ).reset_index(),
            "agreement_classes",
            f"The profiles that give the same bits for {size}×{size} outputs of Gaussian data at $K$ = "
            f"{length}, and the share of outputs that differ from the first row's of that product. A "
            "16-bit output hides most differences, so equal bits here need not be equal on other data.",
            columns={name: name for name in ("format", "output", "profiles")}
            | {"share": ("differ", nb.percent)},
            evidence=classes,
        )
conformance:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    sample_work = 1e8
    seeds = [0, 1, 2]
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    cases = gl.studies.conformance(
        nb.targets(device, live, recording), sample_work=sample_work, seed=seeds[0]
    )
    VERDICTS = ["pass", "fail", "refused", "not applicable"]
    by_suite = cases.groupby(["device", "source"], sort=False)
    summary = pd.DataFrame({v: by_suite.verdict.agg(lambda s, v=v: (s == v).sum()) for v in VERDICTS})
    summary["closest"] = by_suite.tolerance_used.max()
    summary["sampled"] = by_suite.outputs.agg(lambda s: s.str.contains("sample|crop").sum())
    summary["own"] = by_suite.own_device.first().map({True: "yes", False: "no"})
  - |-
    for name, rows in cases.groupby("device", sort=False):
        counts = nb.join(f"{(rows.verdict == v).sum()} {v}" for v in VERDICTS)
        verdict = "Each outcome is what upstream asserts, or a known miss."
        if unexpected := (~rows.as_expected).sum():
            verdict = f"**{unexpected} of these are neither what upstream asserts nor a known miss.**"
        nb.text(f"The {len(rows)} cases on {nb.literal(name)}: {counts}. {verdict}")
  - |-
    nb.data(cases, "conformance")
    nb.table(
        summary.reset_index(),
        "conformance_summary",
        "The verdicts by suite, and the largest share of a tolerance that a case uses. A *sampled* "
        "case "
        "ran on part of its outputs or of its image, so its pass is provisional. The FP8 cases assert "
        "equalities and refusals.",
        columns={"device": "device", "source": "suite", "own": "upstream's target"}
        | {verdict: verdict for verdict in VERDICTS}
        | {"sampled": "sampled", "closest": ("share used", nb.percent)},
        evidence=cases,
    )
  - |-
    failed = cases[cases.verdict == "fail"]
    if len(failed):
        causes = failed.groupby(["device", "source", "case", "format", "blame", "note"], sort=False)
        nb.table(
            causes.tolerance_used.agg(
                cases="size", used=lambda s: nb.span(s, nb.percent)
            ).reset_index(),
            "conformance_failures",
            "The cases that fail, with the stage that errs most in the failing outputs.",
            columns={"device": "device", "source": "suite", "case": "case", "format": "format"}
            | {"cases": "shapes", "used": "share used", "blame": "stage", "note": "why"},
            evidence=cases[cases.verdict.isin(VERDICTS[:2])],
        )
convolutions:
  parameters: |-
    device = "adreno"
    live = None
    recording = None
    seeds = [0, 1, 2]
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    runs = {"float16", "float32"} <= set(devices[0].formats)
    if runs:
        operators = gl.studies.mobile_operators(devices, seeds=seeds)
        folding = gl.studies.batch_norm_folding(devices, seeds=seeds)
        folding["batch norm"] = folding.folded.map({True: "folded", False: "unfolded"})
    else:
        nb.skip("The study compares float16 with float32, and this profile lacks one of them.")
  - |-
    if runs:
        by_operator = operators.groupby(["device", "operator", "k", "format"], sort=False)
        errors = by_operator.normwise.median().unstack().reindex(columns=["float32", "float16"])
        used = by_operator.tolerance_used.max().unstack().reindex(columns=["float16"])
        summary = errors.assign(used=used.float16).reset_index()
        halves = folding[folding.format == "float16"]
        folds = halves.groupby(["device", "batch norm", "weight_scale"]).normwise.median()
  - |-
    if runs:
        sentences = []
        for name, rows in summary.groupby("device", sort=False):
            convolutions = rows[rows.operator.str.contains("conv|transposed")]
            worst, over = rows.loc[rows.float16.idxmax()], rows[rows.used > 1]
            sentences.append(
                f"On {nb.literal(name)}, the convolutions have a normwise error of "
                f"{nb.span(convolutions.float32)} in float32 and {nb.span(convolutions.float16)} in "
                f"float16. Alone, a float16 operator errs by at most {nb.number(worst.float16)}"
                + f" (*{worst.operator}*)"
                * bool(worst.float16 > 1.5 * rows.float16.median())
                + f", and {len(over)} of the {len(rows)} exceed a tolerance of (0.001, 0.001). With "
                f"weights of "
                f"the usual size, a float16 convolution with batch norm errs by "
                f"{nb.number(folds[name, 'folded', 1.0])} "
                f"folded and {nb.number(folds[name, 'unfolded', 1.0])} unfolded."
            )
        nb.finding(" ".join(sentences))
  - |-
    if runs:
        nb.data(operators, "mobile_operators")
        nb.not_run(operators)
        nb.figure(
            gl.plots.dots(operators, x="normwise", row="operator", colour="format"),
            "mobile_operators",
            "The normwise error of each operator. A missing dot means that it is exact.",
            evidence=operators,
        )
  - |-
    if runs:
        nb.table(
            summary,
            "mobile_operators_summary",
            "The normwise error, as the median over the seeds, and the largest share of TVM's "
            "tolerance "
            "(0.001, 0.001) that float16 uses. $K$ is the number of terms in an output.",
            columns={name: name for name in ("device", "operator")}
            | {
                "k": "K",
                "float32": "float32",
                "float16": "float16",
                "used": ("share used", nb.percent),
            },
            evidence=operators,
        )
        if devices[0].profile.library.float16_accumulator == "float16":
            nb.text(
                "This profile sums float16 in float16. A long sum of positive terms then stalls, once "
                "a "
                "term is less than half a step of the total, which is what the global average shows. A "
                "kernel that sums as a tree, or in float32, would not."
            )
  - |-
    if runs:
        nb.data(folding, "batch_norm_folding")
        whole = folding.assign(normwise=folding.normwise.where(folding.nonfinite_mismatches == 0))
        nb.figure(
            gl.plots.curves(
                whole, x="weight_scale", y="normwise", line="batch norm", panel="format", share_y=False
            ),
            "batch_norm_folding",
            "The normwise error of a convolution and its batch norm against the scale of the weights. "
            "Each panel has its own scale. A run with infinite or NaN outputs is left out.",
            evidence=folding,
        )
  - |-
    if runs:
        for name, rows in halves.groupby("device", sort=False):
            ratios = folds[name, "folded"] / folds[name, "unfolded"]
            broken = rows[rows.nonfinite_mismatches > 0]
            text = (
                f"On {nb.literal(name)} in float16, the folded error is "
                f"{nb.span(ratios.drop(broken.weight_scale.unique()))} times the unfolded one"
            )
            if len(broken):
                text += (
                    f" where both are finite. The {nb.join(broken['batch norm'])} form gives infinite "
                    f"or "
                    f"NaN "
                    f"outputs at scales of {nb.span(broken.weight_scale)}: there $\\sigma^2$ and "
                    "$\\varepsilon$ are both subnormal, and a chip that flushes them divides by zero"
                )
            nb.text(text + ".")
error_growth:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    lengths = [16, 128, 1024, 8192]
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    shared = {"inputs": ["Gaussian", "positive"], "lengths": lengths, "seeds": seeds, "size": size}
    sweep = gl.studies.error_sweep(devices, formats=formats, **shared)
    sweep["of_worst_case"] = sweep.componentwise_max / sweep.worst_case_bound
    sweep["of_probabilistic"] = sweep.componentwise_max / sweep.probabilistic_bound
  - |-
    longest = max(lengths)
    at_longest = sweep[sweep.k == longest].groupby(["device", "format", "input"], sort=False)
    summary = at_longest.normwise.agg(normwise="median", least="min", greatest="max")
    summary = summary.join(at_longest[["of_worst_case", "of_probabilistic"]].max())
    summary = summary.join(gl.studies.growth_exponents(sweep)).reset_index()
  - |-
    sentences = []
    for name, rows in summary.groupby("device", sort=False):
        lead = next(f for f in ["float16", "float32", *rows.format] if f in set(rows.format))
        of_lead = rows[rows.format == lead].set_index("input")
        growth = [
            f"{nb.number(row.normwise)} on {family} data"
            + (f" (growing like $K^{{{row.exponent:z.1f}}}$)" if pd.notna(row.exponent) else "")
            for family, row in of_lead.iterrows()
        ]
        worst = rows.loc[rows.normwise.idxmax()]
        fast = ", with fast accumulation" if worst.format.startswith("float8") else ""
        sentences.append(
            f"On {nb.literal(name)} at $K$ = {longest}, the accumulator of a {lead} product has a "
            f"normwise error of {nb.join(growth)}. "
            f"The largest over the formats run is {nb.number(worst.normwise)}, for {worst.format} on "
            f"{worst.input} data{fast}."
        )
  - |-
    beyond = (
        sweep[(sweep.of_probabilistic > 1) & (sweep.of_worst_case <= 1)]
        .groupby(["format", "input"], sort=False)
        .k.min()
    )
    broken = nb.join(
        f"{fmt} on {family} data (first at $K$ = {k})" for (fmt, family), k in beyond.items()
    )
    over = sweep[sweep.of_worst_case > 1]
    share = nb.percent(sweep.of_worst_case[sweep.of_worst_case <= 1].max())
    if len(over):
        sentences.append(
            "The bounds assume that no value is subnormal, and do not hold for "
            f"{nb.join(over.format)} at $K$ = {nb.join(over.k)}, where subnormal values lose their "
            f"accuracy or are flushed to zero. Elsewhere, the emulated errors reach at most {share} "
            "of the worst-case bound."
        )
    elif sweep.of_worst_case.notna().any():
        sentences.append(
            f"Over all lengths, the emulated errors reach at most {share} of the worst-case bound."
        )
    if len(beyond):
        sentences.append(f"They exceed the probabilistic bound for {broken}.")
    elif sweep.of_worst_case.notna().any():
        sentences.append("None exceeds the probabilistic bound.")
    if len(unbounded := sweep[(sweep.device == sweep.device[0]) & sweep.worst_case_bound.isna()]):
        sentences.append(
            f"The library converts {nb.join(unbounded.format)} operands first, so no bound is given "
            "for them."
        )
    if devices[0].profile.library.float16_accumulator == "float16":
        sentences.append(
            "These figures are for a float32 accumulator. This device's default for float16 is a "
            "float16 one, which errs far more."
        )
    sentences.append(
        "The emulation sums each output as one chain; a library that splits $K$ can err less."
    )
    nb.finding(" ".join(sentences))
  - |-
    nb.data(sweep, "error_growth")
    nb.not_run(sweep)
    nb.figure(
        gl.plots.curves(
            sweep,
            x="k",
            y="componentwise_max",
            line="input",
            panel="format",
            bounds=True,
            share_y=False,
        ),
        "error_growth",
        "The largest scaled error against $K$, beside the emulated unit's bounds. Each panel has "
        "its own scale. A missing point means that most seeds gave exact outputs.",
        evidence=sweep,
    )
  - |-
    nb.table(
        summary,
        "error_growth_summary",
        f"The normwise error at $K$ = {longest}, as the median and the range over the seeds; the "
        "exponent $p$ of a fit of that error to $K^p$, from $K$ = 256 up; and the largest scaled "
        "error as a share of each bound.",
        columns={
            "device": "device",
            "format": "format",
            "input": "input",
            "normwise": "median",
            "least": "least",
            "greatest": "greatest",
            "exponent": ("p", lambda p: nb.number(p, decimals=2)),
            "of_worst_case": ("of worst case", nb.percent),
            "of_probabilistic": ("of probabilistic", nb.percent),
        },
        evidence=sweep,
    )
  - |-
    emulated = summary[summary.device == summary.device[0]]
    steep = emulated[emulated.exponent > 0.8].groupby("input", sort=False).format
    nb.text(
        "Rounding errors of either sign cancel in part, and give $p$ near 0.5; errors that share a "
        "sign add up, and give $p$ near 1. "
        + (
            "In the emulation $p$ is above 0.8 for "
            f"{'; and for '.join(f'{nb.join(names)} on {family} data' for family, names in steep)}."
            if len(steep)
            else "In the emulation no fitted $p$ is above 0.8."
        )
    )
    vacuous = sweep[sweep.worst_case_bound >= 1].groupby("format", sort=False).k.min()
    if len(vacuous):
        nb.text(
            "A bound above 1 says nothing, and neither does a share of it. The worst-case bound gets "
            f"there for {nb.join(f'{name} at $K$ = {k}' for name, k in vacuous.items())}."
        )
  - |-
    halves = [name for name in ("float16", "bfloat16") if name in set(sweep.format)]
    if halves:
        own = gl.studies.error_sweep(devices, formats=halves, variant="own type", **shared)
        narrow = gl.studies.error_sweep(
            devices, formats=set(halves) & {"float16"}, variant="float16 accumulation", **shared
        )
        outputs = pd.concat([own, narrow, sweep[sweep.format.isin(halves)]], join="outer")[own.columns]
        suffix = {
            "own type": "",
            "accumulator": " into float32",
            "float16 accumulation": " with a float16 accumulator",
        }
        outputs["product"] = outputs.format + outputs.variant.map(suffix)
        nb.data(outputs, "error_growth_16_bit")
        nb.not_run(own, narrow)
    else:
        nb.text("This run has no 16-bit format.")
  - |-
    if halves:
        nb.figure(
            gl.plots.curves(outputs, x="k", y="normwise", line="product", panel="input"),
            "error_growth_16_bit",
            "The normwise error of 16-bit products against $K$, by the type of the output and of "
            "the accumulator.",
            evidence=outputs,
        )
        last = outputs[(outputs.k == longest) & (outputs.input == "Gaussian")]
        for name, rows in last.groupby("device", sort=False):
            errors = rows.groupby("product", sort=False).normwise.median()
            listed = "; ".join(f"{product}, {nb.number(error)}" for product, error in errors.items())
            nb.text(
                f"On {nb.literal(name)}, with Gaussian data at $K$ = {longest}, the errors are: "
                f"{listed}."
            )
        if overflowed := int(outputs.nonfinite_mismatches.sum()):
            nb.text(f"{overflowed} outputs overflowed, and are left out of these errors.")
evidence:
  parameters: |-
    device = "mi300"
    recording = None
    captures = None  # a folder of GPU recordings, as `gemmlab validate` takes
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    (profile,) = nb.targets(device, recording=recording)
    units = gl.studies.units(profile)
    units["formats"] += units.scales.map(lambda name: f" × {name} scales" if name else "")
    nb.table(
        units,
        "unit_evidence",
        f"Where the model of each {nb.literal(profile.title)} unit comes from.",
        columns={"formats": "operands"}
        | {name: name for name in ("accumulator", "instruction", "evidence", "source")},
    )
  - |-
    library = profile.profile.library
    if "tf32" in profile.formats:
        nb.text(
            "The conversion to TF32 rounds "
            f"{library.tf32_conversion.replace('_', ' ').replace('nearest', 'to nearest')} "
            f"({library.tf32_evidence}: {nb.literal(library.tf32_source)})."
        )
    if units.source.str.contains("Khattak").where(units.evidence == "matches hardware", False).any():
        nb.text(
            "The published recordings are single instructions on roughly standard normal values. They "
            "do not "
            "exercise overflow, NaN, a wide range of exponents or a long chain; for those the "
            "emulator follows the published model. Where a row names two instructions, that model "
            "gives both the same arithmetic, and the recordings are of one."
        )
    elif not recording:
        nb.text("We hold no raw recording from this architecture.")
  - |-
    if recording:
        verified = gl.studies.verify_recording(recording, device)
        machine, wrong = verified.attrs["machine"], verified[verified.verdict == "differs"]
        nb.data(verified, "recording")
        nb.text(
            f"This report takes as evidence a recording made on {nb.literal(machine['title'])} with "
            f"{nb.literal(machine['library'])}. The emulator reproduces every bit of "
            f"{(verified.verdict == 'matches').sum()} of its {len(verified)} cases. A unit is labelled "
            "*matches hardware* by it only if all its short cases match; a schedule stays assumed."
            + (
                f" **The unit's model does not reproduce the recording for "
                f"{nb.join(map(nb.literal, wrong.format[wrong.group == 'unit']))}**, so the emulated "
                "results for that may differ from this GPU's."
                if (wrong.group == "unit").any()
                else ""
            )
        )
        if len(unusual := verified[verified.schedule != "the default"]):
            nb.table(
                unusual.assign(found=unusual.schedule + unusual.note),
                "recording_differences",
                "The recorded cases that the default schedule does not reproduce, with the simplest "
                "schedule that does, or else the first difference.",
                columns={name: name for name in ("format", "case", "verdict")}
                | {"matching_share": ("same bits", nb.percent), "found": "found"},
            )
  - |-
    if captures:
        replayed = gl.studies.replay_captures(captures)
        nb.table(
            replayed,
            "captures",
            f"Recorded GPU results, replayed in this run: {replayed.matches.sum()} of "
            f"{replayed.results.sum()} match bit for bit.",
            columns={"gpu": "GPU"}
            | {name: name for name in ("format", "accumulator", "rule", "results", "matches")},
        )
    elif not recording:
        nb.text(
            "This run replayed no recordings. `gemmlab validate` replays those of Khattak and "
            "Mikaitis (2025), which cover NVIDIA GPUs."
        )
  - |-
    cases = gl.studies.public_cases()
    differing = cases[cases.verdict != "reproduced"]
    names = differing.case.str.partition(":")[0] + " on " + differing.gpu
    nb.text(
        f"The emulator reproduces {len(cases) - len(differing)} of {len(cases)} published values. "
        + (
            f"The rest belong to {names.nunique()} **open mismatches**, whose causes are not known: "
            f"{nb.join(f'*{name}*' for name in names)}."
            if len(names)
            else ""
        )
        + (
            " **At least one concerns this profile**, so its emulated bits may differ from the "
            "hardware's on such products."
            if profile.name in set(differing.profile)
            else ""
        )
    )
  - |-
    def digits(value: float) -> str:
        return f"{value:.9g}".replace("-", "−")


    nb.table(
        cases,
        "public_cases",
        "Published values beside emulated ones. A second-hand value was read in another project's "
        "account of the paper.",
        columns={
            "case": "case",
            "gpu": "GPU",
            "seen": ("seen", digits),
            "emulated": ("emulated", digits),
            "verdict": "verdict",
            "source": "source",
        },
        machine_dependent=["emulated"],
    )
fp8_scaling:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    tensors = None  # a file with a layer of your own, to join the synthetic inputs
    operands = None
    lengths = [16, 128, 1024, 8192]
    length = 4096
    sample_work = 1e8
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    fp8 = [name for name in devices[0].formats if name.startswith("float8")][:2]
    runs = bool(devices[0].recipes and set(fp8) & set(formats or fp8))
    if not devices[0].recipes:
        lacks = "scaled matmul in its profile" if set(fp8) & set(devices[0].formats) else "FP8 unit"
        nb.skip(f"The {nb.literal(devices[0].title)} has no {lacks}, so it runs no scaled product.")
    elif not runs:
        nb.skip("The parameter `formats` leaves out FP8.")
  - |-
    if runs:
        shared = {"seeds": seeds, "size": size}
        inputs = ["Gaussian", "positive", "outliers"]
        if tensors:
            inputs.append(
                gl.studies.load_layer(
                    tensors, operands=operands, sample_work=sample_work, seed=seeds[0]
                )
            )
        recipes = gl.studies.recipe_comparison(devices, inputs=inputs, length=length, **shared)
        growth = gl.studies.accumulation_sweep(devices, lengths=sorted({length, *lengths}), **shared)
        STAGES = ["quantisation", "accumulation", "output_rounding", "total"]
        stages = (
            recipes.groupby(["device", "input", "recipe"], sort=False)[STAGES].median().reset_index()
        )
        at_length = (
            growth[growth.k == length]
            .groupby(["device", "input", "accumulation"], sort=False)
            .normwise.median()
        )
  - |-
    if runs:
        emulated = stages[stages.device == stages.device[0]].set_index(["input", "recipe"])
        usual = emulated.loc["Gaussian", "tensor"]
        sentences = [
            f"With one scale a tensor, quantising Gaussian operands to {fp8[0]} gives a normwise "
            f"error of {nb.percent(usual.quantisation)} at $K$ = {length}. "
            f"On {nb.literal(usual.device)}, default accumulation adds "
            f"{nb.number(usual.accumulation)} and a {recipes.output[0]} output "
            f"{nb.number(usual.output_rounding)}."
        ]
        for family in [name for name in ("outliers", "layer") if name in emulated.index]:
            errors = emulated.loc[family].dropna().quantisation
            by_seed = recipes[recipes.input == family].groupby("recipe").quantisation
            clear = by_seed.max()[errors.idxmin()] < by_seed.min()["tensor"]
            sentences.append(
                f"On {'the given layer' if family == 'layer' else 'data with outliers'} the "
                f"quantisation error is {nb.percent(errors['tensor'])}"
                + (
                    f"; of the recipes that this library runs, *{errors.idxmin()}* does best, at "
                    f"{nb.percent(errors.min())}."
                    if clear
                    else ", and no recipe that this library runs does better by more than the "
                    "spread of the seeds."
                )
            )
        for name, errors in at_length.xs("positive", level="input").groupby("device", sort=False):
            fast, default = errors[name, "fast"], errors[name, "default"]
            sentences.append(
                f"On positive data, the accumulation error on {nb.literal(name)} is "
                + (
                    f"{nb.number(fast)} with or without fast accumulation."
                    if fast == default
                    else f"{nb.number(fast)} with fast accumulation and {nb.number(default)} without."
                )
            )
        nb.finding(" ".join(sentences))
  - |-
    if runs:
        cliffs = gl.studies.scale_sweep(
            formats=fp8, inputs=["Gaussian", "outliers"], length=min(length, 1024), **shared
        )
        nb.data(cliffs, "fp8_scale")
        views = {
            "normwise": "normwise error",
            "saturated": "share saturated",
            "underflowed": "share flushed to zero",
        }
        curves = pd.concat(
            cliffs.assign(view=title, value=cliffs[column], case=cliffs.format + ", " + cliffs.input)
            for column, title in views.items()
        )
        nb.figure(
            gl.plots.curves(
                curves.rename(columns={"value": "error or share"}),
                x="scale_factor",
                y="error or share",
                line="case",
                panel="view",
            ),
            "fp8_scale",
            f"The quantisation error against both operands' scale at $K$ = {cliffs.k[0]}, and the "
            "share of the values lost at each end.",
            evidence=cliffs,
        )
  - |-
    if runs:
        readings = []
        for (name, family), rows in cliffs.groupby(["format", "input"], sort=False):
            errors = rows.groupby("margin").normwise.median()
            safe = errors.index[errors <= 2 * errors[0]]
            readings.append(f"from $2^{{{safe.min()}}}$ to $2^{{{safe.max()}}}$ for {name} ({family})")
        too_small = cliffs[cliffs.margin == -2].groupby(["format", "input"]).normwise.median()
        nb.text(
            "Of the factors tried, in steps of four, the error stays within twice its usual value "
            f"{'; '.join(readings)}. A scale four times too small gives an error of "
            f"{nb.span(too_small, nb.percent)}."
        )
  - |-
    if runs:
        nb.data(recipes, "fp8_recipes")
        by_input = emulated.quantisation.unstack("input", sort=False).reset_index()
        nb.table(
            by_input,
            "fp8_quantisation",
            f"The quantisation error of each recipe, as the median over the seeds, at $K$ = {length}"
            + (
                f". The layer is {nb.literal(inputs[-1].description)}, with $K$ = "
                f"{inputs[-1].shape[1]}; outputs: {inputs[-1].outputs}."
                if tensors
                else "."
            ),
            columns={"recipe": "recipe"} | {name: (name, nb.percent) for name in by_input.columns[1:]},
            evidence=by_input,
        )
        nb.text(
            "Two things in this table are easy to misread. Positive operands end just below a power "
            "of two, which is the worst case for the OCP rule's saturation; the *mxfp8* and *mxfp4* "
            "errors there would be far smaller on the same data times 0.7. "
            "And these outliers hardly strain e4m3's range: what a finer float32 scale gains is "
            "that each block's largest value lands exactly on a code, which a power of two cannot "
            "arrange."
        )
        for name, rows in recipes[recipes.total.isna()].groupby("device", sort=False):
            nb.text(
                f"The library of {nb.literal(name)} refuses "
                f"{nb.join(rows.recipe.str.partition(',')[0])}, so the figure leaves those out."
            )
  - |-
    if runs:
        ran = recipes.dropna(subset="total")
        apart = ran.melt(["device", "input", "recipe"], STAGES[:3], "stage", "normwise")
        nb.figure(
            gl.plots.dots(
                apart.assign(stage=apart.stage.str.replace("_", " ")),
                x="normwise",
                row="recipe",
                colour="stage",
                panel="input",
            ),
            "fp8_stages",
            "The three steps' errors for the recipes that the library runs, with default "
            f"accumulation and a {nb.join(ran.output, 'or')} output. A missing dot is no error."
            + (" A live device's accumulation includes its output rounding." if live else ""),
            evidence=ran,
        )
        largest = emulated.dropna()[STAGES[:3]].idxmax(axis=1)
        others = largest[largest != "quantisation"].index.get_level_values("input")
        nb.text(
            f"In the emulation, quantisation is the largest step in {len(largest) - len(others)} of "
            f"these {len(largest)} cases."
            + (f" The others are on {nb.join(others)} data." if len(others) else "")
            + " On positive data, quantisation errors that have no bias average out over the sum, "
            "while the result grows with $K$."
        )
  - |-
    if runs:
        targets = gl.studies.format_comparison(inputs=inputs, length=length, **shared)
        nb.data(targets, "fp8_formats")
        medians = targets.groupby(["format", "target", "input"], sort=False)[
            ["normwise", "differing"]
        ].median()
        by_format = medians.normwise.unstack(sort=False)
        by_format["differing"] = medians.differing.xs("Gaussian", level="input")
        nb.table(
            by_format.reset_index(),
            "fp8_formats_summary",
            "The quantisation error with one scale a tensor, and the share of the Gaussian outputs "
            "that differ in bfloat16 from those of the first row.",
            columns={"format": "format", "target": "amax goes to"}
            | {name: (name, nb.percent) for name in by_format},
            evidence=targets,
        )
  - |-
    if runs:
        ocp, low, high, wide = (by_format.iloc[i] for i in range(4))
        nb.text(
            f"On Gaussian data, e5m2 has {nb.number(wide.Gaussian / ocp.Gaussian)} times the error "
            "of e4m3. Scaled to 224, fnuz holds the same values as OCP scaled to 448, and "
            f"{nb.percent(low.differing)} of the outputs differ. "
            f"Scaled to 240 it has {nb.number(high.Gaussian / ocp.Gaussian, 3)} times the error, yet "
            f"{nb.percent(high.differing)} of the outputs differ, so two sides of a port must agree "
            "on the target."
        )
  - |-
    if runs:
        nb.data(growth, "fp8_accumulation")
        nb.not_run(growth)
        quantisation = growth[(growth.accumulation == "fast") & (growth.device == growth.device[0])]
        beside = pd.concat(
            [
                growth,
                quantisation.assign(
                    accumulation="quantisation, for scale", normwise=quantisation.quantisation
                ),
            ]
        )
        nb.figure(
            gl.plots.curves(beside, x="k", y="normwise", line="accumulation", panel="input"),
            "fp8_accumulation",
            "The accumulation error of a float32 output against $K$, taken against the exact "
            "product of the quantised operands. A missing point means that most seeds gave exact "
            "outputs.",
            evidence=growth,
        )
        errors = quantisation.groupby(["input", "k"], sort=False)[["normwise", "quantisation"]].median()
        overtakes = errors[errors.normwise > errors.quantisation].reset_index().groupby("input").k.min()
        nb.text(
            "In the emulation, fast accumulation costs more than quantisation "
            f"{nb.join(f'on {family} data at $K$ = {k}' for family, k in overtakes.items())}, the "
            "least such length tried."
            if len(overtakes)
            else "In the emulation, fast accumulation costs less than quantisation at every length "
            "tried."
        )
  - |-
    if runs:
        cases = gl.studies.pytorch_fp8_cases(devices[0], seed=seeds[0])
        nb.table(
            cases,
            "pytorch_fp8_cases",
            f"The FP8 cases on {nb.literal(cases.device[0])}: {cases.as_expected.sum()} of "
            f"{len(cases)} go as upstream expects, or are not asserted there. The refusals come from "
            "the profile's rules, not from running the library.",
            columns={"case": "case", "expected": "upstream expects", "outcome": "outcome"},
        )
gradients:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    batches = [16, 256, 4096]
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    shared = {"seeds": seeds, "size": size}
    runs = bool({"float16", "bfloat16"} & set(devices[0].formats))
    if runs:
        fusion = gl.studies.fusion_sweep(devices, **shared)
        gradients = gl.studies.gradient_sweep(devices, batches=batches, **shared)
    else:
        nb.skip("The study needs float16 or bfloat16, and this profile has neither.")
  - |-
    if runs:
        # Two effects belong to one architecture each, so those profiles run beside this one.
        own = devices[0].name
        small = gl.studies.small_gradients([*devices, *["mi250"] * (own != "mi250")], **shared)
        signs = gl.studies.accumulator_bias(
            [*devices, *["mi300"] * (not own.startswith("mi300"))], batches=batches, **shared
        )
  - |-
    if runs:
        by_epilogue = fusion.groupby(["device", "format", "epilogue", "fused"], sort=False)
        gains = (
            by_epilogue.normwise.median().unstack().rename(columns={True: "fused", False: "unfused"})
        )
        gains["ratio"] = gains.unfused / gains.fused
        gains = gains.join(by_epilogue.kernels.max().xs(True, level="fused")).reset_index()
        largest = max(batches)
        at_largest = gradients[gradients.batch == largest]
        medians = at_largest.groupby(["device", "format", "input", "gradient"]).normwise.median()
  - |-
    if runs:
        sentences = []
        for name, rows in gains.groupby("device", sort=False):
            half = medians[name, "float16", "Gaussian"] if "float16" in set(rows.format) else None
            sentences.append(
                f"On {nb.literal(name)}, an unfused epilogue has "
                f"{nb.span(rows.ratio, lambda r: nb.number(r, 3))} "
                "times the normwise error of a fused one."
            )
            if half is not None:
                errors = nb.join(f"{nb.number(error)} for {which}" for which, error in half.items())
                sentences.append(
                    f"With {largest} rows of Gaussian float16 data, the errors are {errors}."
                )
        near = small[(small.device == "mi250 (emulated)") & (small.gradient_size == 2.0**-16)]
        lost = near.groupby("remedy").normwise.median()
        sentences.append(
            "On MI250 (emulated), float16 gradients of size $2^{-16}$ give a weight gradient that is "
            "off "
            "by "
            f"{nb.percent(lost['none'])}; loss scaling brings that to "
            f"{nb.percent(lost['loss scaling'])}, "
            f"and the alternate path to {nb.percent(lost['alternate'])}."
        )
        nb.finding(" ".join(sentences))
  - |-
    if runs:
        nb.data(fusion, "fusion")
        nb.not_run(fusion)
        nb.table(
            gains,
            "fusion_summary",
            "The normwise error of a linear layer, as the median over the seeds."
            + " PyTorch cannot fuse every epilogue, so *kernels* counts those that the fused call took."
            * bool(live),
            columns={name: name for name in ("device", "format", "epilogue", "fused", "unfused")}
            | {"ratio": ("ratio", lambda r: nb.number(r, 3))}
            | ({"kernels": "kernels"} if live else {}),
            evidence=fusion,
        )
  - |-
    if runs:
        gradients["case"] = gradients.format + ", " + gradients.input
        nb.data(gradients, "gradients")
        nb.not_run(gradients)
        nb.figure(
            gl.plots.curves(
                gradients, x="batch", y="normwise", line="gradient", panel="case", share_y=False
            ),
            "gradients",
            "The normwise error of each gradient, in the operands' own type, against the batch. Each "
            "panel has its own scale.",
            evidence=gradients,
        )
  - |-
    if runs:
        first = gradients[(gradients.device == gradients.device[0]) & (gradients.gradient == "dw")]
        ends = first.groupby(["format", "input", "batch"], sort=False).normwise.median().unstack()
        growth = (ends[largest] / ends[min(batches)]).groupby("format", sort=False).agg(nb.span)
        nb.text(
            f"From {min(batches)} rows to {largest}, the emulated error of $dw$ changes by a factor of "
            f"{nb.join(f'{factor} in {name}' for name, factor in growth.items())}. A factor near 1 "
            f"means "
            "that a step which does not depend on the batch, such as the last rounding, hides the "
            "sum's "
            "error."
        )
        if overflowed := int(gradients.nonfinite_mismatches.sum()):
            nb.text(f"{overflowed} outputs overflowed, and are left out of these errors.")
  - |-
    if runs:
        nb.data(small, "small_gradients")
        nb.not_run(small)
        nb.figure(
            gl.plots.curves(
                small.rename(columns={"device": "where"}),
                x="gradient_size",
                y="normwise",
                line="remedy",
                panel="where",
            ),
            "small_gradients",
            "The normwise error of a float16 $dw$ against the size of the incoming gradient. An error "
            "of "
            "1 means that all of it is lost.",
            evidence=small,
        )
  - |-
    if runs:
        mi250 = small[small.device == "mi250 (emulated)"].groupby(["remedy", "gradient_size"])
        typical = mi250[["normwise", "zero_share", "slope"]].median()
        ample = small.gradient_size.max()
        zeros = typical.zero_share["none"]
        nb.text(
            f"Without a remedy, MI250's $dw$ is all zeros from a size of "
            f"{nb.number(zeros[zeros == 1].index.max())} "
            "down. The alternate path has a price where gradients are large enough without it: the "
            "error "
            f"rises from {nb.number(typical.normwise['none', ample])} to "
            f"{nb.number(typical.normwise['alternate', ample])}, and truncation makes $dw$ "
            f"{nb.percent(1 - typical.slope['alternate', ample])} too small."
        )
  - |-
    if runs:
        nb.data(signs, "gradient_signs")
        nb.not_run(signs)
        measures = ["normwise", "asymmetric_share", "low_share", "offset"]
        summary = signs.groupby(["device", "batch"], sort=False)[measures].median().reset_index()
        nb.table(
            summary,
            "gradient_signs_summary",
            "A float32 $dw$ of Gaussian float16 data, as medians over the seeds: the share of outputs "
            "with "
            "a one-sided part, the share of those in which it is negative, and its mean over the root "
            "mean square of the whole error.",
            columns={
                "device": "device",
                "batch": "batch",
                "normwise": "normwise",
                "asymmetric_share": ("asymmetric", nb.percent),
                "low_share": ("of those, too low", nb.percent),
                "offset": "offset",
            },
            evidence=signs,
        )
  - |-
    if runs:
        cdna3 = summary[summary.device.str.startswith("mi300") & (summary.batch == largest)].iloc[0]
        nb.text(
            f"With {largest} rows, {nb.percent(cdna3.asymmetric_share)} of CDNA3's emulated outputs "
            f"have a "
            f"one-sided part. Its mean is {nb.percent(abs(cdna3.offset))} of the typical error: "
            + (
                "most of it."
                if abs(cdna3.offset) > 0.5
                else "the lesser part in one step, but one that does not average out over many."
            )
        )
input_families:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    inputs = ["uniform", "Gaussian", "positive", "outliers", "ill-conditioned"]
    length = 4096
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    shared = {"inputs": inputs, "seeds": seeds, "size": size}
    sweep = gl.studies.error_sweep(devices, formats=formats, lengths=[length], **shared)
    # The mean over the root mean square is ±1 when every error is the same, and 0 without bias.
    sweep["signed"] = sweep.bias / sweep.componentwise_rms
    sweep["toward_zero"] = sweep.magnitude_bias / sweep.componentwise_rms
    measures = ["normwise", "componentwise_rms", "bias", "magnitude_bias", "signed", "toward_zero"]
    medians = sweep.groupby(["device", "format", "input"], sort=False)[measures].median().reset_index()
  - |-
    sentences = []
    for name, rows in medians.groupby("device", sort=False):
        lead = next(f for f in ["float16", "float32", *rows.format] if f in set(rows.format))
        error = rows[rows.format == lead].set_index("input").normwise
        sentences.append(
            f"On {nb.literal(name)} at $K$ = {length}, the normwise error in the accumulator of a "
            f"{lead} product runs from {nb.number(error.min())} ({error.idxmin()} data) to "
            f"{nb.number(error.max())} ({error.idxmax()} data)."
        )
        biased = rows[rows[["signed", "toward_zero"]].abs().max(axis=1) > 0.5]
        if len(biased):
            worst = biased.loc[biased[["bias", "magnitude_bias"]].abs().max(axis=1).idxmax()]
            fast = ", with fast accumulation" if worst.format.startswith("float8") else ""
            shrinks = abs(worst.magnitude_bias) >= abs(worst.bias)
            mean = worst.magnitude_bias if shrinks else worst.bias
            way = [["upward", "downward"], ["away from zero", "toward zero"]][int(shrinks)][
                int(mean < 0)
            ]
            sentences.append(
                f"The mean error is over half the root mean square, a strong bias, in {len(biased)} "
                f"of {len(rows)} pairs of format and input; the largest such bias is "
                f"{nb.number(abs(mean))} of $\\left|A\\right|\\left|B\\right|$, {way}, for "
                f"{worst.format} on {worst.input} data{fast}."
            )
        else:
            sentences.append("No format has a mean error over half the root mean square on any input.")
    if devices[0].profile.library.float16_accumulator == "float16":
        sentences.append(
            "These figures are for a float32 accumulator. This device's default for float16 is a "
            "float16 one, which errs far more."
        )
    sentences.append(
        "The emulation sums each output as one chain; a library that splits $K$ can err less."
    )
    nb.finding(" ".join(sentences))
  - |-
    nb.data(sweep, "input_families")
    nb.not_run(sweep)
    nb.table(
        medians.set_index(["device", "format", "input"]).normwise.unstack(sort=False).reset_index(),
        "input_families_normwise",
        f"The normwise error in the accumulator at $K$ = {length}, as the median over the seeds.",
        evidence=sweep,
    )
  - |-
    ratio = "mean / root mean square of the scaled error"
    views = {"signed": "negative: too low", "toward_zero": "negative: toward zero"}
    both = pd.concat(
        sweep.assign(view=title, **{ratio: sweep[column]}) for column, title in views.items()
    )
    nb.figure(
        gl.plots.dots(both, x=ratio, row="format", colour="input", panel="view", log=False, marks=[0]),
        "bias",
        "How one-sided the error is: 0 is no bias, and ±1 is the same error in every output. On the "
        "right, each error is first multiplied by the sign of the exact result. A missing dot means "
        "no error.",
        evidence=sweep,
    )
  - |-
    steady = sweep[sweep.device == sweep.device[0]].groupby(["format", "input"], sort=False)
    clear = 4 / (size * len(seeds) ** 0.5)  # four standard errors of a mean over all the outputs
    for column, way in [("signed", "too low"), ("toward_zero", "toward zero")]:
        found = steady[column].mean().loc[lambda ratios: ratios < -clear].reset_index()
        by_inputs = found.groupby("format", sort=False).input.agg(nb.join).reset_index()
        cases = [
            f"{nb.join(rows.format)} on {families} data"
            for families, rows in by_inputs.groupby("input", sort=False)
        ]
        nb.text(
            f"In the emulation, results lean *{way}* (a mean ratio below −{nb.number(clear)}, which "
            f"is four standard errors) for {'; '.join(cases) or 'no format on any input'}."
        )
  - |-
    usual = [name for name in ("float32", "bfloat16", "float16") if name in set(sweep.format)]
    usual = usual or [sweep.format[0]]
    tails = gl.studies.ulp_distribution(devices, formats=usual, length=length, **shared)
    nb.data(tails, "ulp_distribution")
    pooled = (
        tails.groupby(["device", "format", "input", "ulps"], sort=False)
        .share_beyond.mean()
        .reset_index()
    )
    nb.figure(
        gl.plots.curves(pooled, x="ulps", y="share_beyond", line="input", panel="format"),
        "ulp_distribution",
        f"The share of outputs whose error exceeds a given number of ULP, at $K$ = {length}, over "
        "all seeds. A curve ends where no output is worse.",
        evidence=tails,
    )
  - |-
    missed = (
        tails[tails.ulps == 0.5].groupby(["device", "format", "input"], sort=False).share_beyond.mean()
    )
    nb.table(
        missed.unstack(sort=False).reset_index(),
        "not_correctly_rounded",
        "The share of outputs that are not correctly rounded, that is, off by more than 0.5 ULP, "
        "over all seeds.",
        columns={"device": "device", "format": "format"}
        | {name: (name, nb.percent) for name in tails.input},
        evidence=tails,
    )
int4_weights:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    tensors = None  # a file with a layer of your own, to quantise here
    operands = None
    checkpoint = None  # a quantised model's folder or .gguf file
    layer = None  # and the name of one of its layers
    gptq_version = None
    wrap_zeros = None
    length = 4096
    sample_work = 1e8
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    runs = "float16" in (formats or devices[0].formats)
    if not runs:
        nb.skip("This study has float16 activations, and the parameter `formats` leaves those out.")
  - |-
    STAGES = ["quantisation", "dequantisation", "accumulation", "output_rounding", "total"]
    if runs:
        shared = {"seeds": seeds, "size": size}
        given = {"operands": operands, "sample_work": sample_work, "seed": seeds[0]}
        inputs = [
            "Gaussian",
            "outliers",
            *([gl.studies.load_layer(tensors, **given)] if tensors else []),
        ]
        sweep = gl.studies.weight_stages(devices, inputs=inputs, length=length, **shared)
        growth = gl.studies.dequant_sweep(devices, lengths=[64, 256, 1024, 4096, 16384], **shared)
        # One setting for each input: symmetric, in the groups nearest to 128.
        off = (sweep.group_size - 128).abs()
        usual = sweep[sweep.symmetric & (off == off.groupby(sweep.input).transform("min"))]
        stages = (
            usual.groupby(["device", "input", "weights", "group_size"], sort=False)[STAGES]
            .median()
            .reset_index()
        )
  - |-
    if runs:
        emulated = stages[stages.device == stages.device[0]].set_index(["input", "weights"])
        four, eight = emulated.loc["Gaussian", "int4"], emulated.loc["Gaussian", "int8"]
        sentences = [
            f"Rounding Gaussian weights to nearest in symmetric groups of {four.group_size} gives a "
            f"normwise error of {nb.percent(four.quantisation)} in int4 and "
            f"{nb.percent(eight.quantisation)} in int8 at $K$ = {length}; with outliers, int4 gives "
            f"{nb.percent(emulated.quantisation['outliers', 'int4'])}"
            + (
                f", and on the given layer {nb.percent(emulated.quantisation['layer', 'int4'])}."
                if tensors
                else "."
            ),
            f"For Gaussian int4 on {nb.literal(four.device)}, rounding the dequantised weights adds "
            f"{nb.number(four.dequantisation)}, the default accumulation as one chain "
            f"{nb.number(four.accumulation)}, and the output rounding "
            f"{nb.number(four.output_rounding)}; the largest step is "
            f"{four[STAGES[:4]].astype(float).idxmax().replace('_', ' ')}.",
        ]
        longest = growth[
            (growth.device == four.device) & (growth.k == 16384) & (growth.order == "before")
        ]
        errors = longest.groupby(["accumulate", "input"]).normwise.median()
        if "float16" in errors.index:
            sentences.append(
                "At $K$ = 16384 in groups of 32, those three steps together give "
                f"{nb.number(errors['float16', 'Gaussian'])} with a float16 accumulator and "
                f"{nb.number(errors['float32', 'Gaussian'])} with a float32 one; on positive data, "
                f"{nb.number(errors['float16', 'positive'])} and "
                f"{nb.number(errors['float32', 'positive'])}."
            )
        nb.finding(" ".join(sentences))
  - |-
    if runs:
        kernel = devices[0].profile.library.dequant_kernel
        nb.text(
            (
                f"The library of this profile has a kernel of its own: {nb.literal(kernel)}. Every "
                "other setting here is a what-if, which shows what a typical kernel would return. "
                if kernel
                else "We know of no kernel for integer weights in this profile's library, so the "
                "emulation shows what a typical one would return. "
            )
            + "PyTorch's own kernel runs on compute capability 8.x only, and TVM's on Adreno. The "
            "order of the steps is an assumption everywhere."
            + (" The live device dequantises with torch, and then runs `linear`." if live else "")
        )
  - |-
    if runs:
        nb.data(sweep, "int4_stages")
        own = sweep[sweep.device == sweep.device[0]]
        scheme = own.weights + own.symmetric.map({True: ", symmetric", False: ", zero points"})
        drawn = own.assign(scheme=scheme).drop(columns=["unit_evidence", "device"])
        nb.figure(
            gl.plots.curves(drawn, x="group_size", y="quantisation", line="scheme", panel="input"),
            "int4_groups",
            "The normwise quantisation error against the group size. The last size is $K$, which is "
            "one scale for each channel. With outliers, both the weights and the activations have "
            "them.",
            evidence=drawn,
        )
        for family, rows in own[own.weights == "int4"].groupby("input", sort=False):
            errors = rows.groupby(["symmetric", "group_size"]).quantisation.median()
            nb.text(
                f"For int4 with the input family *{family}*, the symmetric error goes from "
                f"{nb.percent(errors[True].iloc[0])} in groups of {errors[True].index[0]} to "
                f"{nb.percent(errors[True].iloc[-1])} for a whole channel. Zero points multiply it "
                f"by {nb.span(errors[False] / errors[True])}."
            )
  - |-
    if runs:
        COLUMNS = {
            "device": "device",
            "input": "input",
            "weights": "weights",
            "group_size": "group",
        } | {name: name.replace("_", " ") for name in STAGES}
        about = (
            f" The layer is {nb.literal(inputs[-1].description)}; outputs: {inputs[-1].outputs}."
            if tensors
            else ""
        )
        nb.table(
            stages,
            "int4_stages_summary",
            "Each step's normwise error for symmetric weights, as the median over the seeds, with "
            "the device's default accumulator. A float16 accumulator needs no output rounding."
            + (" A live device's accumulation includes it." if live else "")
            + about,
            columns=COLUMNS,
            evidence=sweep,
        )
  - |-
    if runs and checkpoint:
        weight = gl.load_quantized(checkpoint, layer, gptq_version=gptq_version, wrap_zeros=wrap_zeros)
        product = gl.studies.stored_layer(weight, tensors, **given)
        loaded = gl.studies.weight_stages(devices, inputs=product, stored=weight)
        nb.text(
            f"## The checkpoint's layer\n\n{nb.literal(layer)} has "
            f"{weight.shape[0]}×{weight.shape[1]} {weight.format} weights. It meets "
            f"{nb.literal(product.description)}; outputs: {product.outputs}."
        )
        nb.table(
            loaded,
            "int4_checkpoint",
            "Each step's normwise error for the checkpoint's layer. Its original weights are not in "
            "the file, so the quantisation error is unknown, and the total is taken against the "
            "stored values.",
            columns={
                name: heading
                for name, heading in COLUMNS.items()
                if name not in ("input", "quantisation")
            },
            evidence=loaded,
        )
  - |-
    if runs:
        nb.data(growth, "int4_accumulation")
        nb.not_run(growth)
        growth["kernel"] = growth.accumulate + " sums, scale " + growth.order
        nb.figure(
            gl.plots.curves(growth, x="k", y="normwise", line="kernel", panel="input"),
            "int4_accumulation",
            "The normwise error of a float16 output against $K$, for int4 in groups of 32, taken "
            "against the exact product with the quantised weights.",
            evidence=growth,
        )
        last = growth[(growth.device == growth.device[0]) & (growth.k == 16384)]
        for accumulator, rows in last.groupby("accumulate", sort=False):
            errors = rows.groupby(["order", "input"], sort=False).normwise.median()
            ratios = (errors["after"] / errors["before"]).items()
            listed = nb.join(f"{nb.number(r)} on {family} data" for family, r in ratios)
            nb.text(
                f"With {accumulator} sums at $K$ = 16384, scaling after instead of before multiplies "
                f"the emulated error by {listed}."
            )
  - |-
    if runs:
        grid = gl.studies.mixed_type_cases(devices, seed=seeds[0])
        nb.data(grid, "mixed_type_cases")
        nb.not_run(grid)
        worst = (
            grid.groupby(["device", "format", "case", "check"], sort=False)
            .tolerance_used.max()
            .unstack(sort=False)
            .reset_index()
        )
        nb.table(
            worst,
            "mixed_type_summary",
            "The largest share of the tolerance used, over the shapes and batches. "
            f"{(grid.verdict == 'pass').sum()} of the {len(grid)} checks pass.",
            columns={"device": "device", "format": "activations", "case": "weights"}
            | {name: (name, nb.percent) for name in grid.check},
            evidence=grid,
        )
  - |-
    if runs:
        shapes = gl.studies.adreno_cases(devices, sample_work=sample_work, seed=seeds[0])
        nb.data(shapes, "adreno_cases")
        shapes["column"] = (
            shapes.case.str.removesuffix(" words")
            + ", "
            + shapes.check.str.replace("float", "fp")
            + " sums"
        )
        by_shape = (
            shapes.set_index(["device", "shape", "outputs", "column"])
            .tolerance_used.unstack(sort=False)
            .reset_index()
        )
        nb.table(
            by_shape,
            "adreno_summary",
            "The share of the tolerance used at each shape, $M \\times K \\times N$, by the packed "
            "words and the accumulator. Over a sample it is a lower limit, and can be far too low."
            + (" A live device multiplies the sample alone." if live else ""),
            columns={"device": "device", "shape": "shape", "outputs": "outputs"}
            | {name: (name, nb.percent) for name in shapes.column},
            evidence=shapes,
        )
        for (name, accumulator), rows in shapes.groupby(["device", "check"], sort=False):
            limit = "at least " * int((rows.outputs != "all").any())
            nb.text(
                f"On {nb.literal(name)} with {accumulator} sums, {(rows.verdict == 'fail').sum()} of "
                f"the {len(rows)} cases exceed the tolerance on the outputs checked, and the largest "
                f"share is {limit}{nb.percent(rows.tolerance_used.max())}."
            )
        nb.text(
            "A share below 100% mostly shows whether some checked output is one float16 step off, "
            "so small differences between the shapes mean nothing, least of all over a sample."
        )
method:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    profile, *measured = nb.targets(device, live, recording)
    units = gl.studies.units(profile)
  - |-
    RULES = {
        "A": "aligns the products and the accumulator to their largest exponent, truncates each "
        "toward zero and adds them; it then truncates the sum, or rounds it to nearest if the "
        "accumulator is float16",
        "A'": "runs rule A from zero over two halves of the block in turn, and adds the accumulator "
        "last with one IEEE 754 addition",
        "G": "sums each group of 16 products exactly, multiplies by the group's scales, and runs "
        "rule A over the groups",
        "B": "aligns, truncates and adds the products alone, joins the accumulator rounding toward "
        "minus infinity, and rounds the total to nearest",
        "C": "is rule B with the products at even and at odd positions summed apart",
        "D": "adds the products in pairs in float32, rounding to nearest, and flushes subnormal "
        "operands and results to zero",
        "E": "adds the products and the accumulator exactly, and rounds once to nearest",
        "H": "rounds each product and then each sum to the accumulator's type, and flushes "
        "subnormal values to zero; it rests on what drivers report, and is an assumption",
        "F": "is one IEEE 754 fused multiply-add for each product",
    }
    rules = " ".join(f"Rule {rule} {RULES[rule]}." for rule in sorted(set(units.rule)))
    nb.text(
        f"[The table](#tab-units) lists the units of the {nb.literal(profile.title)} profile. {rules}"
    )
    for mode in profile.profile.library.modes:
        if mode.default:
            how = "scaled by its largest magnitude, and summed exactly" * (mode.to == "int16")
            nb.text(
                f"By default the library does not use that unit on {nb.join(mode.formats)} operands "
                f"as they are. It first rounds each to {mode.to}{', ' * bool(how)}{how} "
                f"({mode.evidence}). The bounds below do not cover that step."
            )
  - |-
    units["formats"] += units.scales.map(lambda name: f" × {name} scales" if name else "")
    nb.table(
        units,
        "units",
        "The emulated units. *Alignment* counts the bits that a term keeps below the block's "
        "largest exponent, and *result* the fraction bits of the new accumulator. Of two rows for "
        "one format and accumulator, libraries use the first.",
        columns={
            "formats": "operands",
            "accumulator": "accumulator",
            "instruction": "instruction",
            "rule": "rule",
            "block": "block L",
            "alignment_bits": "alignment",
            "result_bits": "result",
            "block_error": "ε",
            "evidence": "evidence",
        },
    )
  - |-
    nb.text(
        f"Each synthetic product has {size}×{size} outputs and is repeated for each of {len(seeds)} "
        "seeds. "
        "Figures show the median over the seeds, in a band or on a bar from the least to the greatest."
    )
    for target in measured:
        nb.text(
            f"Measured results ran on {nb.literal(target.title)} with {nb.literal(target.library)}, "
            "on the same operands. "
            "There the library picks the schedule, with reduced-precision reduction allowed, as is "
            "PyTorch's default, unless a section says otherwise."
        )
model_drift:
  parameters: |-
    model_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    profiles = ["a100", "h100", "mi300"]
    tokens = 128
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    drift = gl.studies.model_drift(profiles, model_name, tokens=tokens)
    logits, layers = drift[drift.layer.isna()], drift[drift.layer.notna()]
    others = logits[logits.device != logits.device.iloc[0]]
  - |-
    nb.finding(
        f"In bfloat16, the logits of {nb.literal(model_name)} as "
        f"{nb.join(map(nb.literal, others.device))} "
        f"are {nb.span(others.distance)} away from those as {nb.literal(logits.device.iloc[0])}, "
        f"normwise, "
        f"and {nb.span(others.differing_share, nb.percent)} of them differ. The most likely token "
        f"changes "
        f"at {nb.span(others.top_token_changes)} of {drift.tokens[0]} positions. Each is "
        f"{nb.span(logits.normwise)} away from the float32 model."
    )
  - |-
    nb.data(drift, "model_drift")
    names = {"distance": f"from {profiles[0]}", "normwise": "from the float32 model"}
    curves = layers.rename(columns=names | {"device": "where"}).melt(
        ["where", "layer"], list(names.values()), "against", "normwise distance"
    )
    nb.figure(
        gl.plots.curves(
            curves, x="layer", y="normwise distance", line="where", panel="against", log_x=False
        ),
        "model_drift",
        "The normwise distance of each decoder layer's output. A missing point means equal outputs.",
        evidence=drift,
    )
  - |-
    nb.table(
        logits,
        "model_drift_logits",
        f"The logits against those of {nb.literal(profiles[0])}, and against the float32 model.",
        columns={
            "device": "device",
            "differing_share": ("differ", nb.percent),
            "distance": "normwise distance",
            "top_token_changes": "top tokens changed",
            "normwise": "from float32",
        },
    )
porting:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    tensors = None
    operands = None
    sample_work = 1e8
    tolerance_seeds = 10
    seeds = [0, 1, 2]
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    runs = bool(devices[0].recipes)
    if not runs:
        nb.skip(f"{nb.literal(devices[0].title)} has no scaled FP8 matmul to port a layer to.")
    # H100's own report ports the layer away from it.
    target = gl.device("mi300") if devices[0].name == "h100" else devices[0]
    layer = gl.studies.load_layer(tensors, operands=operands, sample_work=sample_work, seed=seeds[0])
  - |-
    if runs:
        ports = gl.studies.port_layer(
            [target, *devices[1:]], layer, validated_on="h100", seeds=tolerance_seeds
        )
        first = ports[ports.device == ports.device[0]].set_index("recipe")
        loosest, tightest = first.atol.idxmax(), first.atol.idxmin()
        size = gl.exact_matmul(layer.a, layer.b).square().mean().sqrt().item()
        whose = "your" if tensors else "a synthetic"
        nb.finding(
            f"Between H100 and {nb.literal(target.title)}, both emulated, "
            f"{nb.span(first.differing_share, nb.percent)} of {whose} layer's bfloat16 outputs "
            f"differ, depending on the recipe, and {nb.span(first.failing_share, nb.percent)} fail "
            f"PyTorch's default "
            f"tolerance. With outputs of root mean square {nb.number(size)}, a test against H100's "
            "needs an atol of "
            f"{nb.number(first.atol[loosest])} with the recipe *{loosest}*, where the devices part "
            f"most "
            f"in the stage *{first.stage[loosest]}*, and {nb.number(first.atol[tightest])} with "
            f"*{tightest}* (stage *{first.stage[tightest]}*). Against the unquantised layer, the "
            f"ported one errs by {nb.span(first.normwise)} and H100's by "
            f"{nb.span(first.validated_normwise)}."
        )
        nb.text(
            f"The layer is {nb.literal(layer.description)}. Its shape is "
            f"{'×'.join(map(str, layer.shape))}, and we look at "
            + ("all outputs." if layer.outputs == "all" else f"a {layer.outputs} of the outputs.")
            + " The tables' evidence labels are the other GPU's; [the figure](#fig-porting_stages) has "
            "H100's too."
        )
  - |-
    if runs:
        nb.not_run(ports)
        nb.table(
            ports,
            "porting",
            "The ported layer against H100's output: the shares of outputs that differ and that fail "
            "`assert_close` by default, and the stage to blame. The error is normwise, against the "
            "unquantised layer.",
            columns={name: name for name in ("device", "recipe")}
            | {"differing_share": ("differ", nb.percent), "failing_share": ("fail", nb.percent)}
            | {"stage": "stage", "normwise": "error", "validated_normwise": "H100's error"},
            evidence=ports,
        )
  - |-
    if runs:
        nb.table(
            ports,
            "porting_tolerance",
            f"What a test against H100's output needs, from {tolerance_seeds} shuffles.",
            columns={name: name for name in ("device", "recipe", "atol", "rtol")}
            | {"failure_rate": ("fresh runs failing", nb.percent), "bugs_missed": "bugs it can miss"},
            evidence=ports,
        )
  - |-
    if runs:
        budgets = pd.concat(
            gl.explain(*gl.studies.padded_operands(layer), recipe="tensor", device=where).table
            for where in ["h100", target, *devices[1:]]
        )
        nb.data(budgets, "porting_stages")
        nb.figure(
            gl.plots.dots(
                budgets.rename(columns={"device": "where"}), x="normwise", row="stage", colour="where"
            ),
            "porting_stages",
            "The normwise error of each stage with the recipe *tensor*. A missing dot means that the "
            "stage is exact." + " A live device's stages after the cast show as one." * bool(live),
            evidence=budgets,
        )
pytorch_cases:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    sample_work = 1e8
    seeds = [0, 1, 2]
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    checks = gl.studies.pytorch_cases(devices, formats=formats, sample_work=sample_work, seed=seeds[0])
    runs = len(checks) > 0
    if not runs:
        nb.skip("The cases are in float32, float16 and bfloat16, and this run has none of them.")
  - |-
    def describe(rows: pd.DataFrame) -> str:
        return nb.join(
            f"*{row.check}* in {row.format} at {row.shape} ({nb.percent(row.tolerance_used)})"
            for row in rows.itertuples()
        )


    if runs:
        sentences = []
        what_if = checks[checks.case == "addmm, if split"]
        for name, rows in checks.drop(what_if.index).groupby("device", sort=False):
            failed, passed = rows[rows.verdict == "fail"], rows[rows.verdict == "pass"]
            sentences.append(
                f"On {nb.literal(name)}, {len(passed)} of {len(rows)} checks stay within their "
                f"tolerance; the closest is {describe(passed.nlargest(1, 'tolerance_used'))}."
            )
            if len(failed):
                sentences.append(f"Over it: {describe(failed)}.")
                if failed.note.str.contains("flushed").any():
                    sentences.append(
                        "The identity check fails because subnormal operands are flushed to zero."
                    )
        if len(missed := what_if[what_if.verdict == "fail"]):
            sentences.append(
                "If the library were to split $K$ four ways with 16-bit partial sums, "
                f"{describe(missed)} would be over it."
            )
        if sampled := (checks.outputs != "all").sum():
            sentences.append(
                f"{sampled} of the {len(checks)} rows look at a sample of the outputs, so their "
                "shares are lower limits and their passes provisional."
            )
        nb.finding(" ".join(sentences))
  - |-
    COLUMNS = {
        "device": "device",
        "case": "case",
        "format": "format",
        "shape": "shape",
        "outputs": "outputs",
        "normwise": "normwise",
        "tolerance_used": ("share used", nb.percent),
        "tolerance_used_this_cpu": ("this CPU", nb.percent),
        "verdict": "verdict",
    }
    LOCAL = ["tolerance_used_this_cpu"]
    if runs:
        nb.data(checks, "pytorch_cases", machine_dependent=LOCAL)
        nb.not_run(checks)
        worst = checks.loc[
            checks.groupby(["device", "case", "format", "shape"], sort=False).tolerance_used.idxmax()
        ]
        nb.figure(
            gl.plots.dots(
                worst.assign(name=worst.case + " " + worst["shape"]),
                x="tolerance_used",
                row="name",
                colour="format",
                marks=[1],
            ),
            "pytorch_cases",
            "The share of its tolerance that each case uses, by its closest check. Right of the "
            "line it fails. A missing dot is a share of zero.",
            evidence=checks,
        )
  - |-
    if runs:
        rows = checks[checks.case.str.startswith("addmm")]
        nb.table(
            rows,
            "pytorch_addmm",
            "The addmm cases.",
            columns=COLUMNS,
            evidence=rows,
            machine_dependent=LOCAL,
        )
  - |-
    if runs and len(rows := checks[checks.case == "alignment"]):
        nb.table(
            rows.assign(note=rows.note.replace("", "none")),
            "pytorch_alignment",
            "The alignment case, at 26×2560×5120, on all outputs.",
            columns={"device": "device", "check": "variant"}
            | {name: COLUMNS[name] for name in ("normwise", "tolerance_used", "verdict")}
            | {"note": "effect of the offset"},
            evidence=rows,
        )
    elif runs:
        nb.text("This run leaves out float16, and with it this case.")
  - |-
    if runs:
        rows = worst[worst.case == "large"]
        columns = {
            ("check" if name == "case" else name): ("closest check" if name == "case" else heading)
            for name, heading in COLUMNS.items()
        }
        nb.table(
            rows,
            "pytorch_large",
            "The large cases, each by its closest check.",
            columns=columns,
            evidence=rows,
            machine_dependent=LOCAL,
        )
        if "float16" in set(rows.format):
            nb.text(
                "One float16 step is between 49% and 98% of that relative tolerance, so a float16 "
                "share in that range means that some output is one step from the expected value, "
                "not that the sum is about to fail."
            )
split_k:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    splits = [1, 2, 4, 16]
    split_length = 4096
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    halves = [name for name in ("float16", "bfloat16") if name in (formats or devices[0].formats)]
    if not halves:
        nb.skip("The flag applies to float16 and bfloat16, and this run has neither.")
  - |-
    NAMES = {"accumulator": "float32 partials", "output": "16-bit partials", "in_place": "in place"}
    if halves:
        sweep = gl.studies.split_sweep(
            devices,
            formats=halves,
            inputs=["Gaussian", "positive"],
            length=split_length,
            splits=sorted({1, *splits}),
            seeds=seeds,
            size=size,
        )
        sweep["case"] = sweep.format + ", " + sweep.input
        sweep["joined"] = sweep.reduction.replace(NAMES)
        most = int(sweep.splits.max())
        one_chain = sweep[sweep.splits == 1].groupby("case").normwise.median()
        last = sweep[(sweep.splits == most) | sweep.splits.isna()].groupby(
            ["device", "case", "joined"], sort=False
        )
        summary = (
            last[["normwise", "ulp_median", "ulp_p99"]]
            .median()
            .join(last.nonfinite_mismatches.sum())
            .reset_index()
        )
        summary["ratio"] = summary.normwise / summary.case.map(one_chain)
  - |-
    if halves:
        ratios = summary.groupby("joined").ratio.agg(lambda r: nb.span(r, lambda x: nb.number(x, 3)))
        answer = (
            f"Cutting $K$ = {split_length} into {most} chains instead of one multiplies the emulated "
            f"normwise error of a 16-bit output by {ratios['float32 partials']} with float32 partial "
            f"sums, by {ratios['16-bit partials']} with 16-bit ones, and by {ratios['in place']} when "
            "they are added in place. The emulation cannot tell whether a library cuts it."
        )
        if "flag on" in ratios:
            answer += (
                f" On {nb.literal(summary.device.iloc[-1])}, the error is {ratios['flag on']} "
                f"times the emulated chain's with PyTorch's flag on, and {ratios['flag off']} "
                "times with it off."
            )
        nb.finding(answer)
  - |-
    if halves:
        nb.data(sweep, "split_k")
        nb.not_run(sweep)
        nb.figure(
            gl.plots.curves(
                sweep, x="splits", y="normwise", line="joined", panel="case", share_y=False
            ),
            "split_k",
            f"The normwise error against the number of chains, at $K$ = {split_length}. Each panel "
            "has its own scale."
            + (" A live library picks its own number, so its errors are level lines." if live else ""),
            evidence=sweep,
        )
  - |-
    if halves:
        nb.table(
            summary,
            "split_k_summary",
            f"Errors with {most} chains, as medians over the seeds; the ratio is to one emulated "
            "chain. The normwise error averages over the outputs; the 99th percentile shows the "
            "small results that a rounded partial sum swamps.",
            columns={
                "device": "device",
                "case": "format and input",
                "joined": "reduction",
                "normwise": "normwise",
                "ratio": ("ratio", lambda x: nb.number(x, 3)),
                "ulp_median": "median ULP",
                "ulp_p99": "99th percentile",
                "nonfinite_mismatches": "overflows",
            },
            evidence=sweep,
        )
  - |-
    if halves:
        wide = gl.studies.split_sweep(
            devices,
            formats=halves,
            inputs=["Gaussian", "positive"],
            length=split_length,
            splits=sorted({1, *splits}),
            seeds=seeds,
            size=size,
            variant="accumulator",
        )
        wide["case"] = wide.format + ", " + wide.input
        nb.data(wide, "split_k_accumulator")
        nb.not_run(wide)
        nb.figure(
            gl.plots.curves(wide, x="splits", y="normwise", line="case"),
            "split_k_accumulator",
            "The normwise error of a float32 output against the number of chains, at $K$ = "
            f"{split_length}.",
            evidence=wide,
        )
        errors = wide.groupby(["splits", "case"]).normwise.median()
        nb.text(
            f"In the emulation, the error with {most} chains is "
            f"{nb.span(errors[most] / errors[1], nb.percent)} of that with one."
        )
tensors:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    tensors = None  # a file such as "layer.safetensors"; None gives a synthetic stand-in
    operands = None  # such as {"x": "hidden", "w": "mlp.weight"}
    formats = None
    splits = [1, 2, 4, 16]
    sample_work = 1e8
    seeds = [0, 1, 2]
  cells:
  - |-
    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    layer = gl.studies.load_layer(tensors, operands=operands, sample_work=sample_work, seed=seeds[0])
    rows, length, columns = layer.shape
    # Narrower formats need scaled operands, which is a study of its own.
    unscaled = ("float32", "tf32", "bfloat16", "float16")
    chosen = [name for name in unscaled if name in (formats or devices[0].formats)] or ["float32"]
    stages = gl.studies.error_stages(devices, layer, formats=chosen)
    if not (runs := len(stages) > 0):
        nb.skip("This profile has no format of 16 or 32 bits, which the study needs.")
  - |-
    if runs:
        STAGES = {
            "input_rounding": "input rounding",
            "arithmetic": "arithmetic",
            "output_rounding": "output rounding",
        }
        scope = "all outputs" if layer.outputs == "all" else f"a {layer.outputs} of the outputs"
        sentences = [
            f"The product is {nb.literal(layer.description)}, {rows}×{length}×{columns}; we look at "
            f"{scope}."
        ]
        for name, part in stages.groupby("device", sort=False):
            totals = [
                f"{nb.number(row.total)} in {row.format} (largest stage: "
                f"{STAGES[row[list(STAGES)].astype(float).idxmax()]})"
                if row.nonfinite == 0
                else f"unbounded in {row.format}, where {row.nonfinite} outputs are infinite or NaN"
                for _, row in part.iterrows()
            ]
            sentences.append(f"On {nb.literal(name)} its normwise error is {nb.join(totals)}.")
        nb.finding(" ".join(sentences))
  - |-
    if runs:
        nb.not_run(stages)
        if live and layer.outputs != "all":
            nb.text(
                "The live device multiplied the sample alone, and its library may pick another kernel "
                "for the whole shape. The preset `full` samples nothing."
            )
        if stages.nonfinite.any():
            nb.text(
                f"**Some outputs overflow in {nb.join(stages.format[stages.nonfinite > 0])}.** The "
                f"rest "
                "of this chapter measures the finite outputs only."
            )
        nb.table(
            stages,
            "layer_stages",
            f"The layer's normwise error by stage, over {scope}.",
            columns={
                "device": "device",
                "format": "format",
                **STAGES,
                "total": "total",
                "nonfinite": "infinite or NaN",
            },
            evidence=stages,
        )
  - |-
    if runs:
        lengths = sorted({-(-length // 4**step) for step in range(5)})
        sweep = gl.studies.error_sweep(devices, formats=chosen, inputs=layer, lengths=lengths)
        nb.data(sweep, "layer_growth")
        nb.not_run(sweep)
        nb.figure(
            gl.plots.curves(sweep, x="k", y="componentwise_max", panel="format", bounds=True),
            "layer_growth",
            "The largest scaled error with a float32 accumulator, over the layer's first $K$ input "
            "features.",
            evidence=sweep,
        )
        over = sweep[sweep.componentwise_max > sweep.worst_case_bound]
        if len(over):
            nb.text(
                f"The worst-case bound does not hold for {nb.join(over.format)}: it assumes that no "
                "value is subnormal."
            )
  - |-
    if runs:
        own = gl.studies.error_sweep(
            devices, formats=chosen, inputs=layer, lengths=[length], variant="own type"
        )
        nb.table(
            own.assign(nonfinite=own.nan + own.inf),
            "layer_errors",
            f"Errors over {scope}, less any that are infinite or NaN, in the operands' own type, "
            f"against "
            "the operands as stored. A negative bias is too low, or toward zero.",
            columns={
                "device": "device",
                "format": "format",
                "normwise": "normwise",
                "bias": "bias",
                "magnitude_bias": "in magnitude",
                "ulp_median": "median ULP",
                "ulp_p99": "99th percentile",
                "ulp_max": "largest",
                "nonfinite": "infinite or NaN",
            },
            evidence=own,
        )
        tails = gl.studies.ulp_distribution(devices, formats=chosen, inputs=layer, length=length)
        nb.data(tails, "layer_ulps")
        nb.figure(
            gl.plots.curves(tails, x="ulps", y="share_beyond", line="format"),
            "layer_ulps",
            "The share of the layer's outputs whose error exceeds a given number of ULP. TF32 returns "
            "float32.",
            evidence=tails,
        )
  - |-
    if runs:
        halves = [name for name in chosen if name.endswith("16")]
        if halves:
            split = gl.studies.split_sweep(
                devices, formats=halves, inputs=layer, length=length, splits=splits
            )
            names = {
                "accumulator": "partials as accumulated",
                "output": "16-bit partials",
                "in_place": "in place",
            }
            nb.data(split, "layer_split_k")
            nb.figure(
                gl.plots.curves(
                    split.assign(joined=split.reduction.replace(names)),
                    x="splits",
                    y="normwise",
                    line="joined",
                    panel="format",
                    share_y=False,
                ),
                "layer_split_k",
                "The layer's normwise error in a 16-bit output, by the number of chains and the way "
                "that their partial sums are joined.",
                evidence=split,
            )
        else:
            nb.text("This run has no 16-bit format.")
tf32:
  parameters: |-
    device = "mi300"
    live = None
    recording = None
    formats = None
    inputs = ["uniform", "Gaussian", "positive", "outliers", "ill-conditioned"]
    lengths = [16, 128, 1024, 8192]
    length = 4096
    seeds = [0, 1, 2]
    size = 32
  cells:
  - |-
    import pandas as pd

    import gemmlab as gl
    from gemmlab import notebook as nb

    devices = nb.targets(device, live, recording)
    runs = "tf32" in (formats or devices[0].formats) and "float32" in devices[0].formats
    if "tf32" not in devices[0].formats:
        nb.skip(
            f"The {nb.literal(devices[0].title)} has no TF32 unit, so its float32 products stay in "
            "float32."
        )
    elif "float32" not in devices[0].formats:
        nb.skip("The study compares TF32 with float32, and this profile has no float32.")
    elif not runs:
        nb.skip("The parameter `formats` leaves out tf32.")
  - |-
    SETTINGS = {
        "TF32 off": {"formats": "float32"},
        "TF32 on": {"formats": "tf32"},
        "TF32 unit alone": {"formats": "tf32", "variant": "converted beforehand"},
    }
    if runs:
        grids = [(["Gaussian", "positive"], lengths), (inputs, [length])]
        parts = [
            gl.studies.error_sweep(
                devices, inputs=families, lengths=ks, seeds=seeds, size=size, **options
            ).assign(setting=setting)
            for families, ks in grids
            for setting, options in SETTINGS.items()
        ]
        by_length, by_input = pd.concat(parts[:3]), pd.concat(parts[3:])
  - |-
    if runs:
        medians = by_input.groupby(["device", "input", "setting"], sort=False)[
            ["normwise", "magnitude_bias"]
        ].median()
        summary = medians.normwise.unstack(sort=False).dropna(subset="TF32 on")
        summary["ratio"] = summary["TF32 on"] / summary["TF32 off"]
        summary["magnitude_bias"] = medians.magnitude_bias.xs("TF32 on", level="setting")
        summary = summary.reset_index()
        sentences = []
        typical = summary[(summary.input != "ill-conditioned") | (len(inputs) == 1)]
        for name, rows in typical.groupby("device", sort=False):
            least, most = rows.loc[rows.ratio.idxmin()], rows.loc[rows.ratio.idxmax()]
            unit = rows["TF32 unit alone"] / rows["TF32 on"]
            sentences.append(
                f"On {nb.literal(name)} at $K$ = {length}, TF32 multiplies the normwise error of a "
                f"float32 product by between {nb.number(least.ratio)} ({least.input} data) and "
                f"{nb.number(most.ratio)} ({most.input} data). "
                f"With operands that need no conversion, {nb.span(unit, nb.percent)} of that error "
                "remains."
            )
        nb.finding(" ".join([*sentences, "The emulation sums each output as one chain."]))
  - |-
    if runs:
        rounding = devices[0].profile.library.tf32_conversion
        how = {
            "nearest_even": "rounds the operands to nearest",
            "toward_zero": "truncates the operands, which shrinks every product",
        }
        nb.text(f"In this profile the conversion {how[rounding]}.")
        nb.data(pd.concat([by_length, by_input]).drop_duplicates(), "tf32")
        nb.not_run(*parts)
        nb.figure(
            gl.plots.curves(by_length, x="k", y="normwise", line="setting", panel="input"),
            "tf32",
            "The normwise error of a float32 product against $K$.",
            evidence=by_length,
        )
  - |-
    if runs:
        nb.table(
            summary,
            "tf32_summary",
            f"Normwise errors at $K$ = {length}, as medians over the seeds, and the bias with TF32 "
            "on (negative is toward zero).",
            columns={name: name for name in ["device", "input", *SETTINGS]}
            | {"ratio": "on / off", "magnitude_bias": "bias"},
            evidence=by_input,
        )
        if "ill-conditioned" in inputs:
            nb.text(
                "The ill-conditioned products cancel in pairs before and after the conversion "
                "alike, so that row understates what the conversion does to other ill-conditioned "
                "problems, and the finding leaves it out."
            )
tour:
  parameters: ''
  cells:
  - |-
    import numpy as np
    import torch

    import gemmlab as gl

    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((32, 1024)), rng.standard_normal((64, 1024))
  - |-
    a, b, c = [-(2.0**13), -0.5, -0.25, -0.125], [2.0**10, 1, 1, 1], 2.0**23
    for name in ("v100", "a100", "h100", "mi100", "mi300"):
        print(name, gl.mma(a, b, c, dtype="float16", device=name).values.item())
  - |-
    y = gl.linear(x, w, dtype="bfloat16", device="h100")
    print(f"normwise error {y.errors().normwise:.3g}, at most {y.errors().ulp_max:.3g} ULP")
    y
  - |-
    layer = {"op": "linear", "recipe": "tensor"}
    gl.compare(x, w, devices=["h100", "mi300"], **layer)
  - |-
    budget = gl.explain(x, w, device="h100", **layer)
    gl.notebook.figure(
        budget.plot(), "tour", "The normwise error of each stage.", evidence=budget.table
    )
    print(budget.summary)
  - print(gl.tolerance(x, w, devices="mi300", against="h100", seeds=10, **layer).summary)
  - |-
    hidden = gl.Schedule(splits=4, reduction="in_place")
    seen = gl.linear(x, w, dtype="float16", device="v100", schedule=hidden).values
    print(gl.diagnose(x, w, seen, op="linear", dtype="float16").summary)
  - |-
    inputs, weight = torch.tensor(x).half(), torch.tensor(w).half().requires_grad_()
    with gl.emulate("mi250", log=True) as run:
        torch.nn.functional.linear(inputs, weight).relu().sum().backward()
    run.log[["pass", "operator", "m", "k", "n", "normwise"]]
