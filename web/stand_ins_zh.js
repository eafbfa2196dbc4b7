// Chinese for the stand-ins. In locales/ it would also replace the texts of the real packs, where they are installed.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const unused = (name) => ({ name, tooltip: "不使用：h3lean 会自动规划分块，并在显存不足时自动恢复。" });
const length = (name) => ({ name, tooltip: "标注在文件上的帧数，读取时必须填写相同的值。" });
const STAR7 = {
  chunk_tokens: unused("RoPE 分块"),
  auto_halve_on_oom: unused("显存不足时减半"),
  verbose: unused("详细日志"),
  mlp_chunk_tokens: unused("MLP 分块"),
  qkv_chunk_tokens: unused("QKV 分块"),
  out_proj_chunk_tokens: unused("输出投影分块"),
  disable_dynamic_prefetch: unused("禁用动态预取"),
  reuse_mlp_weights: unused("复用 MLP 权重"),
  attention_backend: { name: "注意力后端", tooltip: "按 h3lean 中最接近的方式运行。" },
};
// A title, our node that lends its texts, and the inputs that differ from it.
const STAND_INS = {
  MiniMaxH3ActivationChunkStar7: ["Star7 激活分块", "H3LeanModel", STAR7],
  MiniMaxH3RoPEChunkPatch: ["Star7 RoPE 分块", "H3LeanModel", STAR7],
  MiniMaxH3AttentionParallel: ["H3 注意力并行", "H3LeanMultiGPU"],
  H3LatentPhaseBarrier: ["H3 阶段释放", "H3LeanBarrier"],
  H3PinnedVAEDevice: ["H3 固定 VAE 设备", "H3LeanVAE"],
  H3Pass1CheckpointSave: ["H3 保存一采检查点", "H3LeanSaveLatent", { frames: length("帧数") }],
  H3Pass1CheckpointLoad: ["H3 读取一采检查点", "H3LeanLoadLatent", { expected_frames: length("预期帧数") }],
};

let ours; // our own nodes' entries in locales/zh

function chineseFor(definition) {
  const isChinese = app.extensionManager.setting.get("Comfy.Locale") === "zh";
  if (!isChinese || definition?.category !== "h3lean/replaced packs") return;
  const [title, id, inputs] = STAND_INS[definition.name];
  const description = `未安装此节点所属的节点包，因此它按“${ours[id].display_name}”运行。${ours[id].description}`;
  return { title, description, inputs: { ...ours[id].inputs, ...inputs }, outputs: ours[id].outputs };
}

function translate(definition) {
  const texts = chineseFor(definition);
  if (!texts) return;
  Object.assign(definition, { display_name: texts.title, description: texts.description });
  definition.output_tooltips = Object.values(texts.outputs).map(({ tooltip }) => tooltip);
  for (const [name, [, options]] of Object.entries({ ...definition.input.required, ...definition.input.optional })) {
    options.tooltip = texts.inputs[name].tooltip;
  }
}

app.registerExtension({
  name: "h3lean.stand_ins_zh",
  async init() {
    ours = (await api.getCustomNodesI18n()).zh.nodeDefs;
  },
  beforeRegisterNodeDef: (_, definition) => translate(definition),
  beforeRegisterVueAppNodeDefs: (definitions) => definitions.forEach(translate),
  nodeCreated(node) {
    const inputs = chineseFor(node.constructor.nodeData)?.inputs;
    if (!inputs) return;
    for (const widget of node.widgets ?? []) widget.label = inputs[widget.name]?.name;
    for (const socket of node.inputs) socket.localized_name = inputs[socket.name]?.name;
  },
});
