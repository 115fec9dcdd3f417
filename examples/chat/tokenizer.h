// Text to tokens and back, with the tokenizer of llama.cpp's library. It is given a vocabulary, and no model.
#pragma once

#include <llama.h>

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using Tokens = std::vector<llama_token>;

class Tokenizer {
 public:
  explicit Tokenizer(const std::string& path) {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    llama_model_params options = llama_model_default_params();
    options.vocab_only = true;
    file_.reset(llama_model_load_from_file(path.c_str(), options));
    if (!file_) throw std::runtime_error("cannot read the vocabulary " + path);
    vocabulary_ = llama_model_get_vocab(file_.get());
  }

  // A user who types the name of a special token means that text.
  Tokens encode(const std::string& text) const {
    return measured<Tokens>([&](llama_token* tokens, int room) {
      return llama_tokenize(vocabulary_, text.data(), int(text.size()), tokens, room, false, false);
    });
  }

  // The token's bytes, which may be only a part of a character.
  std::string decode(llama_token token) const {
    return measured<std::string>(
        [&](char* bytes, int room) { return llama_token_to_piece(vocabulary_, token, bytes, room, 0, false); });
  }

  int size() const { return llama_vocab_n_tokens(vocabulary_); }

 private:
  // Given no room, the library returns the length that it needs, as a negative number.
  template <typename Result, typename Call>
  static Result measured(Call call) {
    Result result(std::abs(call(nullptr, 0)), 0);
    if (!result.empty()) call(result.data(), int(result.size()));
    return result;
  }

  std::unique_ptr<llama_model, void (*)(llama_model*)> file_{nullptr, llama_model_free};
  const llama_vocab* vocabulary_;
};
