// Turns one pair of channels by a quarter, then sees a position outside the table refused.
#include <skiptile/rope.h>

#include <cstdio>

int main() {
  using skiptile::DType;
  using skiptile::Tensor;

  float channels[] = {1, 2};
  const float cos_sin[] = {0, 1};
  const Tensor q = Tensor::contiguous(channels, DType::kFloat32, {1, 1, 2});
  const Tensor table = Tensor::contiguous(cos_sin, DType::kFloat32, {1, 2});
  const Tensor cos = table.slice(1, 0, 1);
  const Tensor sin = table.slice(1, 1, 2);
  const skiptile::Context cpu;

  skiptile::rope::apply(cpu, q, std::nullopt, cos, sin);
  std::printf("(1, 2) turned to (%g, %g)\n", channels[0], channels[1]);

  try {
    const int32_t position = 5;
    skiptile::rope::apply(cpu, q, std::nullopt, cos, sin,
                          {.positions = Tensor::contiguous(&position, DType::kInt32, {1})});
  } catch (const skiptile::Error& error) {
    std::puts(error.what());
    return channels[0] == -2 && channels[1] == 1 ? 0 : 1;
  }
  return 1;
}
