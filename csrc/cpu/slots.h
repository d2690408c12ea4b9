// Where a request's slots lie in a cache [...,B,H,S,D], or in a paged one [...,pages,H,size,D].
#pragma once

#include "runtime/operation.h"

namespace lantern {

class Slots {
 public:
  // `pages` is [B,pages a request] or None.
  Slots(const Tensor& cache, const Tensor& pages, int64_t request)
      : pages_(pages[request]),
        request_(request),
        page_count_(cache.size(-4)),
        page_size_(cache.size(-2)),
        page_bytes_(cache.stride(-4) * cache.item_size()),
        slot_bytes_(cache.stride(-2) * cache.item_size()) {}

  int64_t count() const { return pages_ ? pages_.size(0) * page_size_ : page_size_; }

  // Whether slots `begin` to `end` - 1, all below `count()`, have pages that exist.
  bool mapped(int64_t begin, int64_t end) const {
    if (!pages_ || begin >= end) return true;
    for (int64_t i = begin / page_size_; i * page_size_ < end; ++i)
      if (pages_.integer(i) < 0 || pages_.integer(i) >= page_count_) return false;
    return true;
  }

  // In bytes, from the start of the cache to the slot's first head.
  int64_t offset(int64_t slot) const {
    if (!pages_) return request_ * page_bytes_ + slot * slot_bytes_;
    return pages_.integer(slot / page_size_) * page_bytes_ + slot % page_size_ * slot_bytes_;
  }

  // The addresses of `count` slots from `slot` on, where offset 0 is at `origin`.
  void locate(const char* origin, int64_t slot, int count, const char** addresses) const {
    for (int i = 0; i < count;) {
      const int64_t step = slot_bytes_, left = page_size_ - (slot + i) % page_size_;
      const char* first = origin + offset(slot + i);
      for (int64_t j = 0; j < left && i < count; ++j) addresses[i++] = first + j * step;
    }
  }

 private:
  Tensor pages_;
  int64_t request_, page_count_, page_size_, page_bytes_, slot_bytes_;
};

}  // namespace lantern
