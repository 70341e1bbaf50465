// Every phrase of the page. chinese.js has the same keys.

const ENGLISH = {
  "switch.language": "中文",
  "switch.dark": "Dark",
  "switch.light": "Light",
  colon: ": ",
  token: "Token",
  layer: "Layer",
  "layer.number": "Layer {layer}",
  nats: "{value} nats",
  step: "Step {index}",
  mask: "Mask {index}",
  "step.previous": "Previous step",
  "step.next": "Next step",
  predicts: "{read} is the last token read, so its vector predicts the next: {next}",
  "beams.link": "Beams",
  "candidates.link": "Candidates",
  "lookups.link": "N-gram",
  "alignment.link": "Alignment",
  "attention.link": "Attention",
  "state.link": "State",
  "guesses.link": "Layers",
  "path.link": "Path",
  unobserved: "This step was left out to keep the page small. Ask for it with steps= or --steps.",
  "unobserved.attention":
    "The attention weights of layer {layer} were left out to keep the page small. Ask for them with layers=[{layer}] or --layers {layer}.",
  "unobserved.lacks_attention": "There is no attention at layer {layer} here.",
  "unobserved.no_attention":
    "None of the layers that were recorded has attention. Choose others with layers= or --layers.",
  "unobserved.layers":
    "The chosen layers lie beyond this stack's last. Choose others with layers= or --layers.",
  more: "and {count} more",
  gap: "⋯ {count} left out ⋯",
  "gap.columns": " A dashed line stands for the columns left out, and is headed by their number.",
  "heatmap.hint":
    "Click or tap a cell to read its figure. The arrow keys move; Enter opens the row.",

  "about.vocabulary": "{size} tokens in the vocabulary",
  "kind.decoder": "decoder",
  "kind.encoder-decoder": "encoder-decoder",
  "kind.masked": "masked model",
  "kind.encoder": "encoder",
  "kind.n-gram": "n-gram model",
  "kind.rnn": "RNN",
  "kind.lstm": "LSTM",
  "search.greedy": "greedy search",
  "search.sampling": "sampling",
  "search.beam": "beam search",
  "search.sampled_beam": "sampled beam search",

  "text.title": "The text",
  "text.note":
    "The model wrote the boxed tokens, one at a time. The deeper the colour, the less it expected the token. Click one, or use ← and →, to see how it was chosen.",
  "masks.title": "The text",
  "masks.note":
    "The model reads the whole text at once and guesses each mask from both sides. A box holds its best guess; the deeper the colour, the less sure it is.",
  "tokens.title": "The text",
  "tokens.note":
    "This model turns each token into a vector. It has no head, so it predicts nothing.",
  "text.source": "Source",
  "text.output": "Output",
  "text.expected": "certain",
  "text.surprising": "1 in 1,000 or less",
  "text.bytes":
    "Some tokens hold only part of a character, and stand under it as bytes. Elsewhere, 北₁ and 北₂ are the two tokens that spell 北, and \\xe5\\x8c are bytes that make no character yet.",
  "text.score": "Score",
  "text.result": "The tokens joined into text",
  "text.results": "Results, best first; this page follows the first",
  ending: "Why it ended: ",
  "ending.end_token": "the end token {detail} was chosen.",
  "ending.stop_string": "the text reached the stop string {detail}, which is cut from the result.",
  "ending.max_new_tokens": "it reached the limit on new tokens, max_new_tokens = {detail}.",
  "ending.context": "the model's context of {detail} tokens is full.",
  "ending.blocked": "the options forbade every token. Open the last step, ∅, to see which.",
  "ending.grammar_complete": "{detail} completed the grammar, which allows nothing more.",
  "ending.grammar_broken": "the checkpoint forced {detail}, which the grammar forbids.",

  "candidates.title": "From scores to a token",
  "candidates.note":
    "The tokens that could have come at this step, likeliest first. A dot in a token stands for a space.",
  "candidates.stages":
    "Read from left to right: each column is the distribution after one more stage. Whenever tokens are removed, those left share their probability.",
  "candidates.both": "logit → probability",
  "candidates.probability": "probability",
  "candidates.chosen": "✓ chosen",
  "candidates.removed": "✕ removed",
  "candidates.removals": "Removed {count}:",
  "candidates.others": "All other tokens",
  "candidates.remaining": "Tokens left",
  "figure.probability": "The model's probability",
  "figure.probability.note": "surprisal, −ln p: {surprisal} nats",
  "figure.entropy": "Entropy",
  "figure.entropy.note": "like a choice among {choices} equals",
  "figure.total": "Chain rule: ln P of the output so far",
  "figure.total.note": "the earlier tokens' sum, plus this token's ln p",

  "stage.model": "Model",
  "stage.model.note":
    "it gives every token a score, its logit. Softmax turns the scores into probabilities.",
  "stage.counts.note":
    "its score for a token is the logarithm of a probability estimated from counts.",
  "stage.log_softmax": "Log-softmax",
  "stage.log_softmax.note":
    "beam search adds up log-probabilities, so the later stages act on those.",
  "stage.logit_bias": "Logit bias",
  "stage.logit_bias.note": "adds a fixed amount to the scores of the tokens it names.",
  "stage.repetition_penalty": "Repetition penalty",
  "stage.repetition_penalty.note":
    "for tokens already in the text, divides a positive score by this and multiplies a negative one.",
  "stage.presence_frequency_penalty": "Presence, frequency",
  "stage.presence_frequency_penalty.note":
    "for tokens already written, subtracts the first once, and the second for each use.",
  "stage.not_in_tokenizer": "Unused ids",
  "stage.not_in_tokenizer.note": "removes ids that the tokenizer has no text for.",
  "stage.suppress_tokens": "Suppressed",
  "stage.suppress_tokens.note": "removes tokens that the checkpoint's own settings forbid here.",
  "stage.min_new_tokens": "Minimum length",
  "stage.min_new_tokens.note": "removes the end token until this many tokens are written.",
  "stage.no_repeat_ngram_size": "No-repeat n-gram",
  "stage.no_repeat_ngram_size.note":
    "removes any token that would repeat a run of this many tokens.",
  "stage.bad_words": "Banned words",
  "stage.bad_words.note": "removes any token that would complete a banned word.",
  "stage.grammar": "Grammar",
  "stage.grammar.note":
    "removes any token after which the text could no longer satisfy {options}, and the end token until it does.",
  "stage.token_healing": "Token healing",
  "stage.token_healing.note":
    "the prompt's last characters were taken off, so only tokens that write them again remain.",
  "stage.forced_token": "Forced token",
  "stage.forced_token.note": "the checkpoint requires a certain token at this place.",
  "stage.logits_processor": "Your processor",
  "stage.logits_processor.note": "the function given as logits_processor rewrites the scores.",
  "stage.temperature": "Temperature",
  "stage.temperature.note":
    "divides every logit by this. Below 1 the leaders gain; above 1 the field evens out.",
  "stage.top_k": "Top-k",
  "stage.top_k.note": "keeps only this many of the likeliest tokens.",
  "stage.top_p": "Top-p",
  "stage.top_p.note":
    "keeps the fewest of the likeliest tokens whose probabilities add up to at least this.",
  "stage.min_p": "Min-p",
  "stage.min_p.note": "removes tokens with less than this share of the best one's probability.",
  "stage.beam_minimum": "Enough for beams",
  "stage.beam_minimum.note":
    "too few tokens were left for the search to go on, so the next best come back.",
  choice: "Choice",
  "choice.greedy": "greedy search takes the likeliest token that is left.",
  "choice.sampling": "one token is drawn at random, with the chances in the last column.",
  "choice.beam":
    "beam search compares whole sequences, so a token that is not the likeliest here can still win.",
  "choice.sampled_beam":
    "continuations of all the beams are drawn at random, and the best finished sequence wins.",
  "choice.mask": "the likeliest token fills the mask.",
  "choice.blocked": "no token is left, so generation ends.",

  "beams.title": "The beam search",
  "beams.note":
    "At each step every beam offers its continuations, and only the best few go on. The figure is the total log-probability, after any penalty or temperature. Click a box, or move among them with the arrow keys, to read its hypothesis.",
  "beams.finished": "Finished hypotheses, best first",
  "fate.best": "leads to the result",
  "fate.kept": "kept",
  "fate.pruned": "pruned",
  "fate.finished": "finished",
  "fate.outranked": "ended, but outranked",
  "fate.abandoned": "left unfinished",
  "fate.kept.note": "Kept: its total, {total}, was among the best at this step.",
  "fate.pruned.note": "Pruned: with a total of {total}, it came after enough better hypotheses.",
  "fate.finished.note":
    "Finished with a total of {total}. Divided by its length to the power length_penalty, that scores {score}.",
  "fate.outranked.note":
    "It ended with a total of {total} and a score of {score}, but others took the places.",
  "fate.abandoned.note":
    "Still alive, with a total of {total}, when the search stopped because enough good hypotheses had finished (see early_stopping).",

  "lookups.title": "The n-gram that matched",
  "lookups.note":
    "The model looks for the chosen token after the longest context it can use. If it has never seen that, it backs off: it pays the context's weight, drops the oldest token and looks again.",
  "lookups.order": "{order}-gram",
  "lookups.ngram": "Looked for",
  "lookups.outcome": "Outcome",
  "lookups.factor": "Factor",
  "lookups.found": "found: use its probability",
  "lookups.backed_off": "not found: pay the back-off weight",
  "lookups.no_context": "the context is unknown too: back off for free",
  "lookups.product": "Probability of the token",

  "alignment.title": "Source and output, aligned",
  "alignment.note":
    "Each row is an output token, and shows where in the source the decoder looked as it chose that token: cross-attention, averaged over the heads of the later half of the layers.",
  "alignment.rows":
    "To keep the page small, {shown} of {total} steps have a row. Ask for others with steps= or --steps.",
  "attention.title": "Attention",
  "attention.note":
    "Each row is a token gathering information, and shows how much it takes from the token in each column. A row sums to 1. Every head has a pattern of its own.",
  "attention.kind": "Kind",
  "attention.decoder": "Decoder, to itself",
  "attention.cross": "Decoder, to the source",
  "attention.encoder": "Encoder, to itself",
  "attention.decoder.note": "The causal mask: no token can see a later one.",
  "attention.cross.note":
    "Rows are the tokens that the decoder has read, and columns the source. All of the source is always in view.",
  "attention.encoder.note":
    "An encoder has no causal mask: every token sees the whole text, before it and after it.",
  "attention.masked": "hidden by the causal mask",
  "attention.heads": "Heads",
  "attention.head": "Head {head}",
  "attention.mean": "mean",
  "attention.heaviest": "{token} attends most to",

  "state.title": "The state, step by step",
  "state.note":
    "A recurrent network reads one token at a time, and all it remembers is its state. Each row shows the first values of a layer's output after a token: blue is positive, orange negative.",
  "state.rnn":
    "The state is {size} numbers, however long the text: {layers} × {width}, a hidden vector for each layer.",
  "state.lstm":
    "The state is {size} numbers, however long the text: {layers} × 2 × {width}, a hidden vector and a cell for each layer.",

  "guesses.title": "Each layer's best guess",
  "guesses.note":
    "What the model would say if it stopped after each layer and went straight to the final norm, if it has one, and the head. Only the last layer was trained for that, so early guesses are rough. Blue ones match the chosen token.",
  "guesses.rank": "chosen token: rank {rank}",

  "path.title": "The path of one token",
  "path.note":
    "The real computation, from top to bottom. Each line gives a tensor's shape, mostly positions × width, then the root mean square (RMS) and first values of this token's row: blue is positive, orange negative.",
  "path.stack": "Stack",
  "stack.encoder": "Encoder",
  "stack.decoder": "Decoder",
  "path.layers": "There are {layers} layers, each with its own weights.",
  "path.one_layer": "There is just one layer like this.",
  "path.rms": "RMS {rms}",
  "path.to_decoder":
    "This is the encoder's reading of {token} in its context. The decoder consults it through cross-attention.",
  "block.embedding": "From text to vectors",
  "block.recurrent": "Recurrent cell",
  "block.attention": "Self-attention: tokens exchange information",
  "block.cross_attention": "Cross-attention: the decoder reads the source",
  "block.feed_forward": "Feed-forward: each token is processed alone",
  "block.convolution": "Short convolution: a token mixes with the last few",
  "block.linear_attention": "Linear attention: a memory of fixed size",
  "block.head": "From a vector to a prediction",
  "block.output": "After the last layer",
  "part.ids": "Tokens",
  "part.ids.note": "The text is cut into tokens, each a number in the vocabulary.",
  "part.token": "Embedding",
  "part.token.note": "The number picks one row of a {vocabulary} × {width} table.",
  "part.scaled_token": "Embedding",
  "part.scaled_token.note":
    "The number picks one row of a {vocabulary} × {width} table, which is then scaled by {scale}.",
  "part.position.segment": "Position",
  "part.position.segment.note":
    "A learned vector for where the token stands, plus one that marks the first segment.",
  "part.position.learned": "Position",
  "part.position.learned.note": "A learned vector that says where the token stands.",
  "part.position.sinusoidal": "Position",
  "part.position.sinusoidal.note":
    "Sines and cosines of many wavelengths say where the token stands.",
  "part.position.rotary": "Position",
  "part.position.rotary.note":
    "Nothing is added here. Attention rotates queries and keys by their position.",
  "part.position.relative": "Position",
  "part.position.relative.note":
    "Nothing is added here. Attention adds a learned bias that depends on the distance between two tokens.",
  "part.input": "Embedding + position",
  "part.input.note": "One vector now holds both what the token is and where.",
  "part.norm.layer": "Layer norm",
  "part.norm.layer.note":
    "Brings the vector to mean 0 and variance 1, then applies a learned gain and bias.",
  "part.norm.rms": "RMS norm",
  "part.norm.rms.note": "Divides the vector by its root mean square, then applies a learned gain.",
  "part.query": "Query, Q",
  "part.query.note": "What this token looks for. Heads × head width: {heads} × {head_width}.",
  "part.cross_query": "Query, Q",
  "part.cross_query.note": "What this token looks for. The keys and values come from the encoder.",
  "part.key": "Key, K",
  "part.key.note": "What this token can be found by.",
  "part.value": "Value, V",
  "part.value.note": "What this token hands to those that attend to it.",
  "part.weights": "Attention weights",
  "part.weights.note":
    "Softmax of the query's dot products with the keys in view, which most models first divide by the square root of the head width. Here, the largest, averaged over heads.",
  "part.mixed": "Weighted values",
  "part.mixed.note": "Each head sums the values by its weights. The heads lie side by side.",
  "part.output_gate": "Gate",
  "part.output_gate.note": "The token decides how much of each value passes, from 0 to 1.",
  "part.filtered": "Filtered",
  "part.filtered.note":
    "Each value is a weighted sum over the last few positions, between two gates.",
  "part.projected": "Output projection",
  "part.projected.note": "A matrix turns it into the update.",
  "part.recalled": "Recalled",
  "part.recalled.note":
    "Each head fades its memory, corrects it for this token's key and value, and reads it with the query.",
  "part.merged": "Output projection",
  "part.merged.note": "A matrix merges the heads into one update.",
  "part.sum": "Add",
  "part.sum.note": "The residual connection: the update is added to the vector that came in.",
  "part.hidden": "Hidden layer",
  "part.hidden.note": "A matrix widens the vector, and {activation} bends it.",
  "part.gated": "Gated hidden layer",
  "part.gated.note":
    "Two matrices widen the vector. One result, through {activation}, multiplies the other.",
  "part.down": "Back to the width",
  "part.down.note": "Another matrix narrows it to {width} values, the update.",
  "part.cell": "Cell",
  "part.cell.note": "The long-term memory. Gates decide what to forget and what to add.",
  "part.lstm": "Hidden vector",
  "part.lstm.note":
    "What the output gate lets out of the cell, for the next layer and the next token.",
  "part.rnn": "Hidden vector",
  "part.rnn.note":
    "The tanh of a product of the input plus a product of the previous hidden vector.",
  "part.logits": "Head",
  "part.logits.note":
    "The last layer's vector gives a logit to each of the {vocabulary} tokens. Here, the step's leading candidates.",
  "part.softmax": "Softmax",
  "part.softmax.note": "Exponentiate and divide by the sum: a distribution over the vocabulary.",
  "activation.relu": "ReLU",
  "activation.relu_squared": "squared ReLU",
  "activation.gelu": "GELU",
  "activation.gelu_tanh": "GELU",
  "activation.silu": "SiLU",

  "options.title": "Options in force",
  "options.note":
    "A value comes from the caller, else from the checkpoint, else from nextok. The same options and seed give the same text again.",
  "options.defaults": "Options at nextok's defaults",
  "options.unused": "; this search does not use it",
  "origin.caller": "given by the caller",
  "origin.checkpoint": "from the checkpoint",
  "origin.default": "default",
  "origin.implied": "follows from the other options",
  "origin.random": "picked at random",

  "omitted.title": "What is left out",
  "omitted.note":
    "Long runs are cut down so that the page stays small. Choose what to look at with layers= and steps=, or --layers and --steps.",
  "omitted.prompt": "The last {shown} of the prompt's {total} tokens are shown.",
  "omitted.source": "The first {shown} of the source's {total} tokens are shown.",
  "omitted.candidates": "Candidates are listed for {shown} of {total} steps.",
  "omitted.positions": "The network is observed at {shown} of {total} positions.",
  "omitted.source_positions": "The encoder is observed at the first {shown} of {total} positions.",
  "omitted.layers": "{shown} of {total} layers are shown.",
  "omitted.attention_layers": "Attention maps cover {shown} of {total} layers.",
  "omitted.keys":
    "Self-attention maps keep the {shown} heaviest of {total} columns, so a row may sum to less than 1.",
  "omitted.source_keys":
    "Maps of attention to the source keep the {shown} heaviest of {total} columns, so a row may sum to less than 1.",
  "omitted.beam_steps": "The tree shows the first {shown} of {total} steps.",
  "omitted.beam_offers": "The tree shows the best {shown} of {total} continuations.",
  "omitted.finished": "The best {shown} of {total} finished hypotheses are listed.",
  "omitted.sentences":
    "The source was answered as {total} sentences. The network and any beams are shown for the first only; explain another by itself to look into it.",
  "omitted.values": "{shown} of the {total} values of {name} are listed.",
};
