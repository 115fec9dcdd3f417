// A conversation with the compiled model. Each line of standard input is a message, and its reply is printed as it
// is made. The session's state holds the conversation so far, so only new tokens are ever run.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "chat_template.h"
#include "decoder.h"
#include "tilewright/weights_file.h"
#include "tokenizer.h"

namespace {

constexpr size_t longest_reply = 512;
constexpr size_t tokens_in_a_run = DECODER_INPUT_0_ELEMENTS;
// A run must start within the range of `past`, so only a run of the most tokens could fill the cache further.
constexpr size_t capacity = DECODER_PAST_CAPACITY - tokens_in_a_run + 1;

class Chat {
 public:
  explicit Chat(const std::string& folder)
      : tokenizer_(folder + "/vocabulary.gguf"), weights_path_(folder + "/decoder/" DECODER_WEIGHTS_FILE) {
    if (tokenizer_.encode(sample_text) != sample_tokens) {
      throw std::runtime_error("the tokenizer disagrees with the checkpoint's. Give export.py another --splitting");
    }
    if (tw_open_weights(&context_, weights_path_.c_str()) != 0) {
      throw std::runtime_error("cannot read " + weights_path_);
    }
    context_.workspace = workspace_.get();
  }
  ~Chat() { tw_close_weights(&context_); }

  void answer(const std::string& message) {
    const Tokens words = tokenizer_.encode(message);
    const Tokens first = turn(before_first_message, words), later = turn(after_reply, words);
    if (first.size() >= capacity) {
      std::fprintf(stderr, "[The message has %zu tokens, and the limit is %zu.]\n", first.size(), capacity - 1);
      return;
    }
    if (length() > 0 && length() + later.size() >= capacity) {
      std::fprintf(stderr, "[The conversation is full, so a new one starts.]\n");
      decoder_reset(state_.get());
    }
    feed(length() == 0 ? first : later);
    print_reply();
  }

 private:
  size_t length() const { return decoder_length(state_.get()); }

  static Tokens turn(Tokens tokens, const Tokens& words) {
    tokens.insert(tokens.end(), words.begin(), words.end());
    tokens.insert(tokens.end(), before_reply.begin(), before_reply.end());
    return tokens;
  }

  // Adds tokens to the conversation, and leaves the scores for the next one in `logits_`.
  void feed(const Tokens& tokens) {
    for (size_t start = 0; start < tokens.size(); start += tokens_in_a_run) {
      const size_t end = std::min(start + tokens_in_a_run, tokens.size());
      const std::vector<int64_t> ids(tokens.begin() + start, tokens.begin() + end);
      decoder::Sizes sizes{};
      sizes.tokens = int32_t(ids.size());
      const int status = decoder::run(ids.data(), sizes, logits_.data(), state_.get(), context_);
      if (status == TW_WRONG_WEIGHTS) throw std::runtime_error(weights_path_ + " is cut short, or of another build");
      if (status != TW_OK) throw std::runtime_error("the run failed with status " + std::to_string(status));
    }
  }

  // Takes the likeliest token each time.
  void print_reply() {
    const auto start = std::chrono::steady_clock::now();
    // A model may have more scores than there are tokens.
    const auto last = logits_.begin() + std::min<size_t>(logits_.size(), tokenizer_.size());
    size_t count = 0;
    for (; count < longest_reply && length() < capacity; ++count) {
      const auto token = llama_token(std::max_element(logits_.begin(), last) - logits_.begin());
      if (std::count(stops.begin(), stops.end(), token)) break;
      std::cout << tokenizer_.decode(token) << std::flush;
      feed({token});
    }
    std::cout << std::endl;
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "[%zu tokens, %.0f a second]\n", count, count / seconds.count());
  }

  Tokenizer tokenizer_;
  std::string weights_path_;
  std::unique_ptr<decoder::Workspace> workspace_{new decoder::Workspace};
  std::unique_ptr<decoder::State> state_{new decoder::State};
  std::vector<float> logits_ = std::vector<float>(DECODER_OUTPUT_0_ELEMENTS);
  tw_context context_{};
};

}  // namespace

int main(int argc, char** argv) try {
  Chat chat(argc > 1 ? argv[1] : MODEL_FOLDER);
  for (std::string line; std::cerr << "> ", std::getline(std::cin, line);) {
    if (!line.empty() && line.back() == '\r') line.pop_back();
    if (!line.empty()) chat.answer(line);
  }
  std::cerr << "\n";
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "chat: %s\n", error.what());
  return 1;
}
