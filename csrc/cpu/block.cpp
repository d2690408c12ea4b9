// A Llama block over a tree's nodes: the nine operations that a model would call, in one call.
#include <initializer_list>

#include "panels.h"

namespace lantern {
namespace {

struct Product {
  Tensor weight;  // [outputs,inputs], or a packed weight's panels
  Tensor scales;  // an int16 weight's, or None
  Tensor bias;    // [outputs] or None
};

struct Block : Named {
  Tensor x = get("x");  // [R,M,width], the input of layer 0
  // The same shape. Their sum is this layer's output, and the next one's input.
  Tensor total = get("total");
  Tensor change = get("change");
  Tensor attention_norm = get("attention_norm");  // [width] or None
  Tensor ffn_norm = get("ffn_norm");
  Product qkv{get("qkv"), get("qkv_scales"), get("qkv_bias")};
  Product out{get("out"), get("out_scales"), get("out_bias")};
  Product gate_up{get("gate_up"), get("gate_up_scales"), get("gate_up_bias")};
  Product down{get("down"), get("down_scales"), get("down_bias")};
  int64_t mixed_width = integer("mixed_width");  // of attention's output
  int64_t inner = integer("inner");
  Tensor cache = get("cache");
  int64_t layer = integer("layer");

  // An argument that an operation takes as it came.
  Argument same(const char* name) const { return {name, get(name)}; }
};

// What Python passes as None.
constexpr int64_t kZeros[8] = {};
const Tensor kNone{{nullptr, kZeros, kZeros, 0, kInt64, false}};

using Sizes = std::initializer_list<int64_t>;

// A contiguous tensor of up to four dimensions.
class Scratch : public Tensor {
 public:
  Scratch(const Tensor& like, Sizes shape) : Tensor(like), memory_(lay_out(shape) * item_size()) {
    data = memory_;
    sizes = sizes_;
    strides = strides_;
  }

 private:
  int64_t lay_out(Sizes shape) {
    int64_t count = 1;
    ndim = shape.size();
    for (int dim = ndim - 1; dim >= 0; --dim) {
      sizes_[dim] = shape.begin()[dim];
      strides_[dim] = count;
      count *= sizes_[dim];
    }
    return count;
  }

  int64_t sizes_[4];
  int64_t strides_[4];
  Buffer<char> memory_;
};

void call(const char* name, std::initializer_list<Argument> arguments) {
  const Operation* operation = lantern_operations();
  while (std::strcmp(operation->name, name)) operation = operation->next;
  operation->run({arguments.begin(), int(arguments.size()), threads()});
}

// What the operations assume of a weight. Python holds the tensors themselves, so they may have
// changed since it checked them.
struct Fits {
  Dtype dtype;

  bool operator()(const Tensor& tensor, Sizes shape) const {
    if (!std::equal(shape.begin(), shape.end(), tensor.sizes, tensor.sizes + tensor.ndim))
      return false;
    int64_t stride = 1;
    for (int dim = tensor.ndim - 1; dim >= 0; stride *= tensor.size(dim--))
      if (tensor.size(dim) > 1 && tensor.stride(dim) != stride) return false;
    return tensor.dtype == dtype;
  }

  bool or_none(const Tensor& tensor, Sizes shape) const {
    return !tensor || (*this)(tensor, shape);
  }

  bool operator()(const Product& product, int64_t outputs, int64_t inputs) const {
    const bool plain = !product.scales && (*this)(product.weight, {outputs, inputs});
    return (plain || is_packed(product.weight, product.scales, outputs, inputs)) &&
           or_none(product.bias, {outputs});
  }
};

void linear(const Tensor& x, const Product& product, const Tensor& out) {
  const auto& [weight, scales, bias] = product;
  if (weight.ndim == 2) {
    call("linear", {{"x", x}, {"weight", weight}, {"bias", bias}, {"out", out}});
  } else {
    call("packed_linear",
         {{"x", x}, {"panels", weight}, {"scales", scales}, {"bias", bias}, {"out", out}});
  }
}

void block(const Block& a) {
  require(a.x.ndim == 3, "x must have three dimensions");
  const int64_t rows = a.x.size(0);
  const int64_t count = a.x.size(1);
  const int64_t width = a.x.size(2);
  const int64_t kv_heads = a.cache.size(3);
  const int64_t head = a.cache.size(5);
  const int64_t heads = a.mixed_width / head;
  const int64_t inner = a.inner;
  const int64_t columns = (heads + 2 * kv_heads) * head;
  require(rows == a.cache.size(2) && count <= a.get("depth").size(-1) && a.layer >= 0 &&
              a.layer < a.cache.size(0),
          "the inputs do not fit the cache or the tree");
  const Fits fits{a.x.dtype};
  const auto head_norm = [&](const char* weight, const char* bias, int64_t heads) {
    return !a.get("q_weight") ||
           (fits(a.get(weight), {heads, head}) && fits(a.get(bias), {heads, head}));
  };
  require(heads > 0 && heads % kv_heads == 0 && heads * head == a.mixed_width &&
              fits(a.qkv, columns, width) && fits(a.out, width, heads * head) &&
              fits(a.gate_up, 2 * inner, width) && fits(a.down, width, inner) &&
              fits.or_none(a.attention_norm, {width}) && fits(a.ffn_norm, {width}) &&
              head_norm("q_weight", "q_bias", heads) && head_norm("k_weight", "k_bias", kv_heads),
          "the weights do not fit the inputs or the cache");

  const Scratch sum(a.x, {rows, count, width});
  const Scratch normed(a.x, {rows, count, width});
  const auto add_norm = [&](Tensor x, Tensor change, Tensor weight, Tensor total) {
    call("add_norm", {{"x", x},
                      {"change", change},
                      {"weight", weight},
                      {"normed", normed},
                      {"total", total},
                      a.same("eps")});
  };
  if (a.layer) {
    add_norm(a.total, a.change, a.attention_norm, sum);
  } else if (a.attention_norm) {
    add_norm(a.x, kNone, a.attention_norm, kNone);
  }
  {
    const Scratch qkv(a.x, {rows, count, columns});
    const Scratch q(a.x, {rows, heads, count, head});
    const Scratch mixed(a.x, {rows, count, heads, head});
    linear(a.attention_norm ? normed : a.x, a.qkv, qkv);
    call("rotate_and_store", {{"qkv", qkv},
                              {"q", q},
                              a.same("cache"),
                              a.same("layer"),
                              a.same("root"),
                              a.same("shift"),
                              a.same("depth"),
                              a.same("rates"),
                              a.same("scale"),
                              a.same("grid"),
                              a.same("q_weight"),
                              a.same("q_bias"),
                              a.same("k_weight"),
                              a.same("k_bias")});
    call("tree_attention", {{"q", q},
                            {"k", a.cache[a.layer][0]},
                            {"v", a.cache[a.layer][1]},
                            {"out", mixed},
                            {"prefix", a.get("root")},
                            {"scale", a.get("attention_scale")},
                            {"pages", kNone},
                            a.same("start"),
                            a.same("ancestors")});
    const int64_t flat_sizes[] = {rows, count, heads * head};
    Tensor flat = mixed;  // a product reads no strides of its contiguous input
    flat.sizes = flat_sizes;
    flat.ndim = 3;
    linear(flat, a.out, a.change);
  }
  add_norm(a.layer ? sum : a.x, a.change, a.ffn_norm, a.total);
  const Scratch both(a.x, {rows, count, 2 * inner});
  const Scratch gated(a.x, {rows, count, inner});
  linear(normed, a.gate_up, both);
  call("swiglu", {{"x", both}, {"out", gated}});
  linear(gated, a.down, a.change);
}

LANTERN_OPERATION(block);

}  // namespace
}  // namespace lantern
