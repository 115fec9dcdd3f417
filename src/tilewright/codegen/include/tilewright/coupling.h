// Class probabilities from the probabilities of pairs of classes: the second method of Wu, Lin and Weng (2004).
#pragma once

namespace tw {

// Minimizes p'Qp over the p that sum to 1, one coordinate at a time. It stops where LIBSVM does, whose results these
// models were fitted to give: when Qp is constant within 0.005 / classes, or after 100 sweeps.
// q: [rows][classes][classes]. p: [rows][classes].
inline void couple_classes(const float* q, float* p, int rows, int classes) {
  const auto gradient = [&](int i) {
    float sum = 0;
    for (int j = 0; j < classes; ++j) sum += q[i * classes + j] * p[j];
    return sum;
  };
  const float tolerance = 0.005f / static_cast<float>(classes);
  for (int row = 0; row < rows; ++row, q += classes * classes, p += classes) {
    for (int i = 0; i < classes; ++i) p[i] = 1 / static_cast<float>(classes);
    for (int sweep = 0; sweep < 100; ++sweep) {
      float objective = 0;
      for (int i = 0; i < classes; ++i) objective += p[i] * gradient(i);
      bool settled = true;
      for (int i = 0; i < classes; ++i) {
        const float gap = gradient(i) - objective;
        settled = settled && gap < tolerance && gap > -tolerance;
      }
      if (settled) break;
      for (int i = 0; i < classes; ++i) {
        const float slope = gradient(i), curvature = q[i * classes + i];
        const float step = (objective - slope) / curvature, total = 1 + step;
        objective = (objective + step * (step * curvature + 2 * slope)) / (total * total);
        p[i] += step;
        for (int j = 0; j < classes; ++j) p[j] /= total;
      }
    }
  }
}

}  // namespace tw
