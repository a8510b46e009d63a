// What this server offers in each list, and the value of a control that the user has not touched.

const FIRST_VALUES = {
  display: "formatted", format: "text", split: "chunks", tool_choice: "auto",
  body: '{"inputs": "Good morning."}',
  subject: "What do pandas eat?",
  candidates: "Paris lies on the Seine.\nThe giant panda lives on bamboo.\nBrown bears catch salmon.",
};

const option = (value, label, preferred = false) => ({value, label, preferred});
const serves = (info, task) => info?.models?.some(each => each.task === task);

export function firstValue(name, {info}) {
  const {features, default_parameters: defaults = {}} = info ?? {};
  if (name === "memory_id") return defaults.memory_id ?? "playground";
  if (name === "prefix") {
    return defaults.prefix ?? (features?.chat ? "Summarize this text: " : features?.languages ? "summarize: " : "");
  }
  const followsServer = ["update_rule", "adapter_id", "src_lang", "tgt_lang", "format"].includes(name);
  return (followsServer ? defaults[name] : undefined) ?? FIRST_VALUES[name];
}

/** The views, of which a new tab opens the first. */
export function views(info) {
  if (!info.features) return ["handler"];
  const {chat, languages, memory} = info.features;
  const writing = chat ? ["chat", "text", "document"] : languages ? ["document", "text"] : ["text", "document"];
  const compares = serves(info, "embed") || serves(info, "rerank");
  return [...(serves(info, "generate") ? writing : []), compares && "compare", memory && "memory"].filter(Boolean);
}

/** The operator's default may be in the model's own spelling, such as `deu_Latn`, which no list has. */
function languageOptions(languages, preferred, operators) {
  const options = languages.map(({code, name}) => option(code, name, code === preferred));
  const unlisted = operators && !languages.some(({code}) => code === operators);
  return unlisted ? [option(operators, operators), ...options] : options;
}

const LISTS = {
  decoding: ({info}) => [
    option("", "The server's default"), option("greedy", "Greedy"), option("sampling", "Sampling"),
    info?.max_beams > 1 && option("beams", "Beam search"),
  ],
  // No request can set the operator's adapter aside.
  adapter_id: ({info}) => [
    !info?.default_parameters?.adapter_id && option("", "The base model"),
    ...(info?.adapters ?? []).map(name => option(name, name)),
  ],
  task: ({info}) => [
    info?.features?.languages && option("translate", "Translate"),
    !info?.features?.translator && option("instruct", "Instruct"),
  ],
  measure: ({info}) => [
    serves(info, "embed") && option("embed", "The similarity of their embeddings"),
    serves(info, "rerank") && option("rerank", "The reranker's score"),
  ],
  src_lang: ({info, languages}) => languageOptions(
    languages.filter(each => each.targets.length > 1), "en", info?.default_parameters?.src_lang),
  tgt_lang: ({info, languages}, field) => {
    const from = field("src_lang"), operators = info?.default_parameters?.tgt_lang;
    const targets = new Set(languages.find(({code}) => code === from)?.targets);
    const others = languages.filter(({code}) => code !== from && (!targets.size || targets.has(code)));
    const preferred = [navigator.language.split("-")[0], "en", "de"].find(x => others.some(({code}) => code === x));
    return languageOptions(others, preferred, operators !== from && operators);
  },
};

/** The options of a list that depends on the server, and undefined for any other control. */
export const choices = (name, state, field) => LISTS[name]?.(state, field).filter(Boolean);
