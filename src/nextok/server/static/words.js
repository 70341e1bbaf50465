
// The playground's own phrases, each in English and in Chinese.
const PLAYGROUND_WORDS = {
  title: ["playground", "试验台"],
  key: ["API key", "API 密钥"],
  "key.note": [
    "This server was started with a key. The page keeps it only until it is closed.",
    "这台服务器设有密钥。本页只在关闭之前保留它。",
  ],
  "key.use": ["Continue", "继续"],
  "key.wrong": ["That is not this server's key.", "密钥不正确。"],
  unreachable: ["The server does not answer; is it still running?", "服务器没有响应，它还在运行吗？"],

  "mode.generate": ["Generate", "生成"],
  "mode.fill": ["Fill masks", "填空"],
  "mode.encode": ["Look inside", "查看内部"],
  "mode.score": ["Score", "打分"],
  prompt: ["Prompt", "提示词"],
  source: ["Source", "源文本"],
  text: ["Text", "文本"],
  context: ["Context (optional, and not scored)", "上文（可不填，不计分）"],
  mask: ["Insert a mask", "插入掩码"],
  chat: ["Send it as a chat message", "作为对话消息发送"],

  temperature: ["Temperature", "温度"],
  top_k: ["Top-k", "Top-k"],
  top_p: ["Top-p", "Top-p"],
  num_beams: ["Beams", "束宽"],
  max_new_tokens: ["New tokens", "生成长度"],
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
