// The playground's own phrases, each in English and in Chinese.

const WORDS = {
  title: ["playground", "试验台"],
  key: ["API key", "API 密钥"],
  "key.note": [
    "This server was started with a key. The page does not store it, and asks again after a reload.",
    "这台服务器设有密钥。本页不会保存密钥，刷新后需要重新输入。",
  ],
  "key.use": ["Continue", "继续"],

  "mode.chat": ["Chat", "对话"],
  "mode.generate": ["Generate", "生成"],
  "mode.fill": ["Fill masks", "填空"],
  "mode.encode": ["Look inside", "查看内部"],
  "mode.score": ["Score", "打分"],
  prompt: ["Prompt", "提示词"],
  source: ["Source", "源文本"],
  text: ["Text", "文本"],
  context: ["Context", "上文"],
  "context.note": ["Optional, and not scored", "可不填，不计分"],
  source_lang: ["From", "源语言"],
  target_lang: ["Into", "目标语言"],
  mask: ["Insert a mask", "插入掩码"],

  options: ["Settings", "设置"],
  temperature: ["Temperature", "温度"],
  top_k: ["Top-k", "Top-k"],
  top_p: ["Top-p", "Top-p"],
  num_beams: ["Beams", "束宽"],
  max_new_tokens: ["New tokens", "生成长度"],
  max_tokens: ["Longest answer", "回答长度上限"],
  off: ["off", "关"],
  seed: ["Seed", "种子"],
  again: ["Draw again", "再抽一次"],
  "search.greedy": [
    "Greedy search takes the likeliest token. Raise the temperature to sample.",
    "贪心搜索每步取概率最高的词元。调高温度即可改为采样。",
  ],
  "search.sampling": [
    "Sampling draws each token from those that top-k and top-p keep.",
    "采样：从 top-k 和 top-p 保留的词元中随机抽取。",
  ],
  "search.beam": [
    "Beam search follows several texts at once, and returns the best.",
    "束搜索同时保留多条候选，最后取得分最高的一条。",
  ],
  "search.sampled_beam": [
    "The beams are sampled. Set the temperature to 0 for a plain beam search.",
    "各束由采样得到。把温度设为 0 即是普通的束搜索。",
  ],

  "chat.note": [
    "Ask something. Under each answer, {turn.explain} shows how the model chose it, token by token.",
    "问点什么吧。点击回答下方的{turn.explain}，就能看到模型是怎样逐个选出词元的。",
  ],
  message: ["Message", "消息"],
  "message.note": ["Enter sends; Shift+Enter starts a new line.", "Enter 发送，Shift+Enter 换行。"],
  send: ["Send", "发送"],
  clear: ["New chat", "新对话"],
  thinking: ["Thinking", "思考过程"],
  "turn.explain": ["Explain", "解释"],
  "turn.again": ["Answer again", "重新回答"],
  "turn.token": ["1 token", "1 个词元"],
  "turn.tokens": ["{count} tokens", "{count} 个词元"],
  "ending.stopped": ["Stopped before the end.", "回答已中止。"],
  "ending.length": ["Cut short; raise {max_tokens} for more.", "回答被截断，可以调高{max_tokens}。"],
  "ending.context": ["Cut short: the model's context is full. Press {clear}.", "模型的上下文已满，回答被截断。请点击{clear}。"],

  "work.connect": ["Connecting…", "正在连接…"],
  "work.answer": ["Answering…", "正在回答…"],
  "work.explain": ["Running the model…", "模型正在运行…"],
  "work.score": ["Scoring…", "正在打分…"],
  stop: ["Stop", "停止"],
  retry: ["Try again", "重试"],

  // By code. The form ".chat" is for a conversation, and ".vague" for a limit that is not known.
  "problem.stopped": ["Stopped.", "已停止。"],
  "problem.key": ["That is not this server's key.", "密钥不正确。"],
  "problem.unreachable": ["The server does not answer; is it still running?", "服务器没有响应，它还在运行吗？"],
  "problem.forbidden": [
    "The server does not accept this page's address. Open the one that it printed when it started.",
    "服务器不接受本页的地址。请打开它启动时显示的地址。",
  ],
  "problem.busy": ["The server is busy with other requests.", "服务器正忙于处理其他请求。"],
  "problem.failed": ["The model failed; the server's log says why.", "模型运行出错，原因见服务器日志。"],
  "problem.seed": [
    "{seed}, under {options}, must be a whole number from 0 to 18446744073709551615.",
    "{options}中的{seed}必须是 0 到 18446744073709551615 之间的整数。",
  ],
  "problem.empty": ["Type something in {field}.", "请在{field}中输入内容。"],
  "problem.no_mask": ["There is no mask to fill. Press {mask}.", "还没有要填的空。请点击{mask}。"],
  "problem.too_many_masks": [
    "{field} has over {limit} masks; remove some.",
    "{field}中的掩码超过了 {limit} 个，请删去一些。",
  ],
  "problem.unknown_text": [
    "Much of {field} is outside the model's vocabulary. Write in a language that it knows.",
    "{field}中有很多内容不在模型的词表里，请改用它学过的语言。",
  ],
  "problem.context_length_exceeded": [
    "{field} is too long: there is room for {limit} tokens. Shorten it.",
    "{field}太长了，最多只能容纳 {limit} 个词元。请删短一些。",
  ],
  "problem.context_length_exceeded.vague": ["{field} is too long. Shorten it.", "{field}太长了，请删短一些。"],
  "problem.context_length_exceeded.chat": [
    "The conversation would be too long. Shorten {message}, or press {clear}.",
    "对话太长了。请删短{message}，或点击{clear}。",
  ],
  "problem.too_many_passes": [
    "A masked model reads everything once for each token, so it scores at most {limit} here. Shorten {text} or {context}.",
    "掩码模型每给一个词元打分，都要把全文重读一遍，所以这里最多只能给 {limit} 个词元打分。请删短{text}或{context}。",
  ],
  "problem.too_much_work": [
    "That is too much for the server at once. Lower {length} or {num_beams} under {options}, or shorten {field}.",
    "计算量超出了服务器的上限。请在{options}中调低{length}或{num_beams}，或删短{field}。",
  ],
  "problem.template": [
    "The model's chat template does not accept this conversation. Press {clear}.",
    "模型的对话模板不接受这段对话。请点击{clear}。",
  ],
  "problem.other_model": [
    "The server now has another model, which cannot explain this answer.",
    "服务器已经换了模型，无法解释这条回答。",
  ],
  "problem.differs": [
    "Run again, the model wrote a different answer, and that is the one explained below. Rounding on a GPU can cause this, as can a restart with other settings.",
    "重新运行时，模型写出了不同的回答，下面解释的是这个新回答。GPU 的舍入误差，或服务器以其他设置重启，都可能造成这种情况。",
  ],
  "problem.other": ["This could not be done with this model.", "当前模型无法完成这项操作。"],
  "problem.said": ["Details", "详细信息（英文）"],

  "score.title": ["How probable the text is", "这段文本有多大概率"],
  "score.note": [
    "Under each token is its surprisal in bits: one bit more means half as probable. A first token with nothing before it has none.",
    "每个词元下方是它的意外度，单位为比特：每多一比特，概率减半。前面没有任何内容的首个词元不计分。",
  ],
  "score.pseudo": [
    "A masked model guesses each token from both sides. The sum is a pseudo-log-likelihood, which does not compare with a true log-probability.",
    "掩码模型根据前后文猜测每个词元，其总和是伪对数似然，不能与真正的对数概率相比。",
  ],
  "score.logprob": ["Log-probability", "对数概率"],
  "score.perplexity": ["Perplexity", "困惑度"],
  "score.bits_per_char": ["Bits per character", "每字符比特数"],
  "score.count": ["Tokens scored", "计分词元数"],
  "score.unknown": ["Unknown tokens", "未登录词元数"],
};

/** `values` fill the {blanks}. Any other blank is a control, which is named by its own label. */
function say(word, values = {}) {
  const text = WORDS[word][nextok.language() === "zh" ? 1 : 0];
  return text.replace(/\{([\w.]+)\}/g, (_, name) => values[name]?.toLocaleString("en") ?? quoted(name));
}

function quoted(word) {
  return `“${say(word)}”`;
}
