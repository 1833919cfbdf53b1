#include "topk/indexed/indexed.h"
#include "topk/select/query_scores.h"

namespace skiptile::topk {
namespace {

template <class ScoreOf>
void write_list(const IndexedParams& params, const QueryTile& tile, int list, float* ranks,
                const ScoreOf& score_of) {
  const IndexedChoice choice(params.rules, tile.first_position);
  int present = 0;
  for (int block = 0; block < choice.blocks; ++block) {
    const uint32_t rank = choice.rank(params, tile, block, score_of);
    cpu::store(ranks + block, rank);
    present += rank != IndexedChoice::kAbsent ? 1 : 0;
  }
  int at = 0;
  const ListWriter out = params.out.writer(list, tile.first_row);
  const auto append = [&](int block) { out.set(at++, block); };
  take_best(ranks, choice.blocks, lesser(present, params.rules.topk), append);
  if (choice.unfinished >= 0) append(choice.unfinished);
  while (at < params.out.count) append(-1);
}

void select_row(const IndexedParams& params, const QueryTile& tile, const QueryScratch& scratch) {
  const IndexedChoice choice(params.rules, tile.first_position);
  if (choice.blocks <= params.rules.topk) {
    for (int list = 0; list < params.plan.lists; ++list) {
      write_list(params, tile, list, scratch.spare, [](int /*key*/) { return 0.0F; });
    }
    return;
  }
  const auto choose = [&](int list, const float* scores) {
    write_list(params, tile, list, scratch.spare, [&](int key) { return scores[key]; });
  };
  const auto score = [&](const auto& take) {
    for_each_head(params, tile, 0, params.first_compressed(tile), choice.visible, scratch.logits,
                  take);
  };
  if (params.indexer == Indexer::kLogit) return score(choose);
  memset(scratch.scores, 0, choice.visible * sizeof(float));
  score([&](int /*head*/, const float* logits) {
    for (int key = 0; key < choice.visible; ++key) {
      scratch.scores[key] += logits[key] < 0 ? 0 : logits[key];
    }
  });
  choose(0, scratch.scores);
}

}  // namespace

template <>
void run_cpu<cpu::kIsa>(const IndexedParams& params) {
  for_each_query(params, [&](const QueryTile& tile, int /*kv_head*/, const QueryScratch& scratch) {
    select_row(params, tile, scratch);
  });
}

}  // namespace skiptile::topk
