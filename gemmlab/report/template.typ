// gemmlab's look, and after it the document. `typst compile report.typ` makes the PDF again.

#let accent = rgb("#0b4f7c")
#let quiet = luma(85)
#let horizontalrule = line(length: 100%, stroke: 0.5pt + quiet)

#let facts(front) = grid(
  columns: (auto, 1fr), column-gutter: 1.2em, row-gutter: 0.6em,
  ..front.facts.map(((name, value)) => (text(fill: quiet, name), value)).flatten(),
)

#let title-page(front, abstract) = page(header: none, footer: none, {
  set par(justify: false)
  text(size: 22pt, weight: "bold", hyphenate: false, front.title)
  if front.authors.len() > 0 {
    v(0cm)
    text(size: 13pt, front.authors.join(", "))
  }
  v(0.3cm)
  block(width: 100%, inset: 12pt, stroke: 1.2pt + accent, {
    text(size: 14pt, weight: "bold", fill: accent, front.status)
    parbreak()
    front.statement
  })
  if abstract != none { block(above: 1.6em)[*Abstract.* #abstract] }
  outline(depth: 1)
  v(1fr)
  text(size: 9.5pt, facts(front))
})

// What a report and a paper have in common.
#let styled(front, body) = {
  set document(title: front.title, author: front.authors, date: none)
  set page(
    paper: "a4",
    margin: (x: 2.5cm, top: 2.6cm, bottom: 2.4cm),
    header: context if here().page() > 1 {
      text(size: 8.5pt, fill: quiet, grid(
        columns: (1fr, auto), column-gutter: 2em, front.title, front.status,
      ))
    },
    numbering: "1",
  )
  set text(font: "Libertinus Serif", size: 10.5pt, lang: "en", region: "GB")
  set par(justify: true, leading: 0.6em)
  set heading(numbering: "1.1")
  show heading: set text(fill: accent)
  show heading.where(level: 1): set block(above: 2em, below: 0.9em)
  show regex("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+"): it => super(typographic: false, size: 0.75em, {
    let raised = "⁻⁰¹²³⁴⁵⁶⁷⁸⁹".clusters()
    it.text.clusters().map(c => "−0123456789".clusters().at(raised.position(r => r == c))).join()
  })
  show raw: set text(size: 1.05em)
  show link: it => if type(it.dest) == label { ref(it.dest) } else { text(fill: accent, it) }
  show figure: set block(above: 1.3em, below: 1.3em)
  show figure.where(kind: table): set figure.caption(position: top)
  show figure.caption: it => block(width: 100%, sticky: it.kind == table, align(left, text(
    size: 9.5pt,
    [*#it.supplement #context it.counter.display(it.numbering).* #it.body],
  )))
  set table(stroke: none, inset: (x: 0.5em, y: 0.33em))
  show table: set par(justify: false)
  body
}

#let report(front, abstract, body) = styled(front, {
  title-page(front, abstract)
  body
})

#let paper(front, abstract, body) = styled(front, {
  align(center, {
    set par(justify: false)
    text(size: 18pt, weight: "bold", hyphenate: false, front.title)
    if front.authors.len() > 0 { block(text(size: 12pt, front.authors.join(", "))) }
    block(text(fill: accent, weight: "bold", front.status))
  })
  if abstract != none { pad(x: 1.2cm, top: 0.5em, text(size: 9.8pt)[*Abstract.* #abstract]) }
  body
})

#let summary(entries) = {
  heading(numbering: none)[Summary of findings]
  set text(size: 10pt)
  entries
}

// The chapter's question, from the last top-level heading before its end, and its answer.
#let summary-entry(end, answer) = context {
  let chapter = query(heading.where(level: 1).before(end)).last()
  let number = if chapter.numbering != none {
    numbering(chapter.numbering, ..counter(heading).at(chapter.location()))
  }
  block(above: 1em, below: 1em)[#link(chapter.location(), strong[#number #chapter.body]) #answer]
}

#let finding(body) = block(
  width: 100%, inset: (x: 10pt, y: 8pt), fill: accent.lighten(93%), stroke: (left: 2pt + accent),
  breakable: false, body,
)

#let captioned(record, caption) = [#caption #text(fill: quiet, record.evidence)]

#let report-figure(record, caption) = [
  #figure(
    image("figures/" + record.name + ".pdf", width: if record.floats { 92% } else { 100% }),  // two to a page
    caption: captioned(record, caption),
    placement: if record.floats { auto },
  )
  #label("fig-" + record.name)
]

#let text-width = 16cm

#let report-table(record, caption) = {
  show figure: set block(breakable: record.rows.len() > 24)
  let across = record.header.len()
  let body = ()
  for (i, row) in record.rows.enumerate() {
    let section = record.sections.at(i, default: none)
    if section != none and (i == 0 or section != record.sections.at(i - 1)) {
      body.push(table.header(level: 2, table.cell(colspan: across, align: left, emph(section))))
    }
    body += row
  }
  let side(x) = if record.numeric.at(x) { right } else { left }
  let cells(size) = text(size: size, hyphenate: false, table(
    columns: across,
    align: (x, y) => side(x) + (if y == 0 { bottom } else { top }),
    fill: (_, y) => if y > 0 and calc.even(y) { luma(246) },
    table.hline(stroke: 0.8pt),
    table.header(..record.header.map(strong), table.hline(stroke: 0.4pt)),
    ..body,
    table.hline(stroke: 0.8pt),
  ))
  // Smaller type comes before wrapped cells.
  let fitted = context {
    let fits(size) = measure(cells(size)).width <= text-width
    cells((8.5pt, 8pt, 7.5pt).find(size => size == 7.5pt or fits(size)))
  }
  [
    #figure(
      fitted, kind: table, caption: captioned(record, caption),
      placement: if record.floats { auto },
    )
    #label("tab-" + record.name)
  ]
}

#let appendices(body) = {
  place.flush()  // no study's figure comes among them
  counter(heading).update(0)
  set heading(numbering: "A.1", supplement: [Appendix])
  body
}

#let references(body) = {
  set heading(numbering: none)
  set text(size: 9.5pt)
  set par(justify: false, hanging-indent: 1.5em, spacing: 0.8em)
  body
}

#let cited(bibtex) = {
  place.flush()  // no figure comes after the references
  set text(size: 9.5pt)
  set par(justify: false, spacing: 0.8em)
  bibliography(bytes(bibtex), title: [References], style: "chicago-author-date")
}

#let numbered(equation) = {
  set math.equation(numbering: "(1)")
  equation
}

#let equation-number(target, pattern) = context {
  numbering(pattern, ..counter(math.equation).at(target))
}
