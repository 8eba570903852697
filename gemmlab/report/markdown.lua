-- A pandoc filter for a notebook's Markdown: citations, LaTeX's equations, links and images.
-- markdown.py reads the lines that it writes to standard error, each a kind, a tab and a text.

local plain_reader = os.getenv("GEMMLAB_READER")
local reads_latex = PANDOC_READER_OPTIONS.extensions:includes("raw_tex")
local known = {}
for key in os.getenv("GEMMLAB_KEYS"):gmatch("[^\n]+") do known[key] = true end

local EQUATIONS = {
  equation = true, align = true, alignat = true, flalign = true, gather = true, multline = true,
  eqnarray = true, displaymath = true,
}

local function tell(kind, text)
  io.stderr:write(kind, "\t", (text:gsub("%s+", " ")), "\n")
end

local function typst(source)
  return pandoc.RawInline("typst", source)
end

local function label(name)
  return "label(" .. pandoc.json.encode(name) .. ")"
end

local function inlines(text, reader)
  return pandoc.utils.blocks_to_inlines(pandoc.read(text, reader).blocks)
end

-- A bare @name that is no key is somebody's handle, and stays text.
local function cite(element)
  local result = pandoc.Inlines({})
  for _, citation in ipairs(element.citations) do
    local in_text = citation.mode == "AuthorInText"
    if not known[citation.id] and in_text and pandoc.utils.stringify(element):match("^@") then
      return element.content
    end
    tell("citation", citation.id)
    if #citation.prefix > 0 then
      result:extend(citation.prefix .. { pandoc.Space() })
    end
    local form = in_text and "prose" or citation.mode == "SuppressAuthor" and "year" or "normal"
    local suffix = pandoc.utils.stringify(citation.suffix):gsub("^[,%s]+", "")
    local supplement = suffix == "" and "none" or "[#" .. pandoc.json.encode(suffix) .. "]"
    result:insert(typst(string.format(
      '#cite(%s, form: "%s", supplement: %s);', label(citation.id), form, supplement
    )))
  end
  return result
end

local function equation(text, environment, is_starred)
  local result, labels = pandoc.Inlines({}), {}
  text = text:gsub("\\label%s*(%b{})", function(name)
    table.insert(labels, "eq-" .. name:sub(2, -2))
    return ""
  end):gsub("\\nonumber", ""):gsub("\\notag", "")
  local is_numbered = #labels > 0 or not (is_starred or environment == "displaymath")
  result:insert(typst(is_numbered and "#numbered[" or "#["))
  result:extend(inlines(text, "latex"))
  for _, name in ipairs(labels) do
    tell("label", name)
    result:insert(typst("#metadata(none)#" .. label(name) .. ";"))
  end
  result:insert(typst("];"))
  return result
end

local function latex(text)
  local environment, star = text:match("^%s*\\begin%s*{(%a+)(%*?)}")
  local command = text:match("^\\(%a+)%*?%s*[%[{]")
  if EQUATIONS[environment] then
    return equation(text, environment, star == "*")
  elseif environment then
    tell("environment", environment)
    return {}
  elseif command and command:match("cite") then
    local found = inlines(text, "latex")[1]
    if found and found.t == "Cite" and #found.citations > 0 then return cite(found) end
    tell("citation", text:match("{(.*)}") or text)
    return {}
  elseif command == "eqref" or command == "ref" then
    local name = "eq-" .. (text:match("{(.*)}") or "")
    tell("link", name)
    local pattern = command == "eqref" and "(1)" or "1"
    return { typst(string.format('#equation-number(%s, "%s");', label(name), pattern)) }
  elseif command == "newcommand" or command == "renewcommand" then
    return {} -- pandoc has applied it to this cell's mathematics
  elseif command then
    tell("command", command)
  end
  return inlines(text, plain_reader) .. (text:match("%s$") and { pandoc.Space() } or {})
end

return {
  { -- Jupyter also takes an equation's environment between dollar signs.
    Math = function(math)
      if EQUATIONS[math.text:match("^%s*\\begin%s*{(%a+)%*?}")] then
        return pandoc.RawInline("tex", math.text)
      end
    end,
  },
  {
    Cite = cite,
    RawInline = function(raw) return latex(raw.text) end,
    RawBlock = function(raw) return pandoc.Para(latex(raw.text)) end,
    Link = function(link)
      if link.target:match("^#") then tell("link", link.target:sub(2)) end
    end,
    Header = function(header)
      if header.identifier ~= "" then tell("label", header.identifier) end
    end,
    Image = function(image)
      tell("image", image.src:sub(1, 60))
      return image.caption
    end,
    Str = function(word)
      if reads_latex and word.text:match("^\\begin{") then tell("unclosed", word.text) end
      -- Typst would make an apostrophe after a digit into a prime.
      if word.text:match("%d’") then
        return typst("#" .. pandoc.json.encode(word.text) .. ";")
      end
    end,
  },
}
