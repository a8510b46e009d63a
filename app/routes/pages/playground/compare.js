// Comparing one text with several, by an embedding model or a reranker.

import {Problem} from "./server.js";
import {field, state} from "./state.js";

const dot = (one, other) => one.reduce((sum, value, place) => sum + value * other[place], 0);

/** The request, with `read`, which makes a ranking of its answer. */
export function comparison() {
  const query = field("subject"), texts = field("candidates").split("\n").filter(line => line.trim());
  if (!texts.length) throw new Problem("Write at least one line.", {field: "candidates"});
  const {model_id: model} = state.info.models.find(each => each.task === field("measure"));
  const ranking = (measure, scores) => ({
    caption: `${measure} “${query}”, by ${model}`,
    rows: texts.map((text, place) => ({text, score: scores[place]})).sort((a, b) => b.score - a.score),
  });
  if (field("measure") === "rerank") {
    const read = ({results}) => ranking("Relevance to", results.sort((a, b) => a.index - b.index).map(x => x.relevance_score));
    return {path: "v1/rerank", body: JSON.stringify({query, documents: texts}), read};
  }
  const read = ({data}) => {
    const [first, ...others] = data.map(each => each.embedding);
    const cosine = vector => dot(first, vector) / (Math.sqrt(dot(first, first) * dot(vector, vector)) || 1);
    return ranking("Cosine similarity to", others.map(cosine));
  };
  return {path: "v1/embeddings", body: JSON.stringify({input: [query, ...texts]}), read};
}
