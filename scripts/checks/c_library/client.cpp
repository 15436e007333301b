// Uses ONNX Runtime's C++ interface, on right and wrong input. It passes on ONNX Runtime's own library too.
//
// usage: client MODELS [TOKEN...]
//
// With tokens, it also prints MiniLM's output for them.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <future>
#include <iterator>
#include <thread>

using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;
using Texts = std::vector<std::string>;

#define CHECK(...) ((__VA_ARGS__) ? void() : fail(__LINE__, #__VA_ARGS__))
#define FAILS(code, ...) fails(__LINE__, code, [&] { __VA_ARGS__; })

static std::string models;
static bool is_frit;
static const char *X[] = {"x"}, *Y[] = {"y"};

static void fail(int line, const std::string& what) {
    std::fprintf(stderr, "line %d: %s\n", line, what.c_str());
    std::exit(1);
}

// Gives the message. ONNX Runtime says ORT_FAIL for many things, so only Frit is held to the code.
template <class Work>
static std::string fails(int line, OrtErrorCode code, Work work) {
    try {
        work();
    } catch (const Ort::Exception& error) {
        if (is_frit && error.GetOrtErrorCode() != code) fail(line, std::string("another code: ") + error.what());
        return error.what();
    }
    fail(line, "it did not fail");
    return "";
}

static bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

static std::string read(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

static Ort::Session open(Ort::Env& env, const char* name, const Ort::SessionOptions& options = {}) {
    return {env, (models + name).c_str(), options};
}

static Ort::MemoryInfo cpu() { return Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault); }

template <class T>
static Ort::Value over(std::vector<T>& values, const Shape& shape) {
    return Ort::Value::CreateTensor<T>(cpu(), values.data(), values.size(), shape.data(), shape.size());
}

static Floats floats(const Ort::Value& value) {
    const float* start = value.GetTensorData<float>();
    return {start, start + value.GetTensorTypeAndShapeInfo().GetElementCount()};
}

static Ort::Value run(Ort::Session& session, const char* input, const Ort::Value& value, const char* output) {
    return std::move(session.Run(Ort::RunOptions{nullptr}, &input, &value, 1, &output, 1)[0]);
}

// scale.onnx multiplies each row of x by {2, 3}.
static void declarations(Ort::Env& env) {
    Ort::AllocatorWithDefaultOptions allocator;
    auto session = open(env, "scale.onnx");
    CHECK(session.GetInputNames() == Texts{"x"} && session.GetOutputNames() == Texts{"y"});
    CHECK(std::string(session.GetOverridableInitializerNameAllocated(0, allocator).get()) == "w");
    auto type = session.GetOutputTypeInfo(0);
    auto tensor = type.GetTensorTypeAndShapeInfo();
    CHECK(tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && tensor.GetShape() == Shape{-1, 2});
    CHECK(std::string(tensor.GetSymbolicDimensions()[0]) == "rows");
    FAILS(ORT_INVALID_ARGUMENT, session.GetInputNameAllocated(1, allocator));

    auto metadata = session.GetModelMetadata();
    CHECK(std::string(metadata.GetGraphNameAllocated(allocator).get()) == "scale" && metadata.GetVersion() == 7);
    CHECK(std::string(metadata.GetCustomMetadataMapKeysAllocated(allocator).at(0).get()) == "author");
    CHECK(std::string(metadata.LookupCustomMetadataMapAllocated("author", allocator).get()) == "a test");
    CHECK(metadata.LookupCustomMetadataMapAllocated("nothing", allocator) == nullptr);
    CHECK(Ort::GetAvailableProviders().back() == "CPUExecutionProvider");
}

static void threads_share_a_session_whose_bytes_are_freed(Ort::Env& env) {
    auto bytes = std::make_unique<std::string>(read(models + "scale.onnx"));
    Ort::Session session(env, bytes->data(), bytes->size(), Ort::SessionOptions{});
    std::fill(bytes->begin(), bytes->end(), 0);
    bytes.reset();
    std::vector<std::thread> threads;
    for (int64_t rows = 1; rows <= 4; rows++) {
        threads.emplace_back([&, rows] {
            for (float round = 0; round < 20; round++) {
                Floats x(2 * rows, round), y = floats(run(session, "x", over(x, {rows, 2}), "y"));
                CHECK(y.size() == x.size() && y.front() == 2 * round && y.back() == 3 * round);
            }
        });
    }
    for (auto& thread : threads) thread.join();
}

static void options(Ort::Env& env) {
    Floats x{1, 1}, more(4), weight{5, 7};
    auto replacement = over(weight, {2});
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(2).DisableCpuMemArena().SetGraphOptimizationLevel(ORT_ENABLE_BASIC);
    options.AddConfigEntry("note", "kept").AddInitializer("w", replacement).EnableProfiling((models + "trace").c_str());
    Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, "rows", 1));
    CHECK(options.Clone().GetConfigEntry("note") == "kept" && !options.HasConfigEntry("other"));
    auto session = open(env, "scale.onnx", options);
    CHECK(session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape() == Shape{1, 2});
    CHECK(floats(run(session, "x", over(x, {1, 2}), "y")) == weight);
    FAILS(ORT_INVALID_ARGUMENT, run(session, "x", over(more, {2, 2}), "y"));
    CHECK(has(read(session.EndProfilingAllocated(Ort::AllocatorWithDefaultOptions{}).get()), "_kernel_time"));
}

static void outputs_in_the_callers_memory(Ort::Env& env) {
    auto session = open(env, "scale.onnx");
    Floats x{1, 2}, y(2), wrong(4);
    auto input = over(x, {1, 2}), output = over(y, {1, 2}), misfit = over(wrong, {2, 2});
    session.Run(Ort::RunOptions{}, X, &input, 1, Y, &output, 1);
    CHECK(y == Floats{2, 6} && output.At<float>({0, 1}) == 6 && output.GetTensorSizeInBytes() == 8);
    FAILS(ORT_INVALID_ARGUMENT, output.At<float>({0, 2}));
    FAILS(ORT_INVALID_ARGUMENT, session.Run(Ort::RunOptions{}, X, &input, 1, Y, &misfit, 1));

    Ort::IoBinding binding(session);
    // The binding keeps these two values alive, and reads x as it is at each run.
    binding.BindInput("x", over(x, {1, 2}));
    binding.BindOutput("y", over(y, {1, 2}));
    x[0] = 10;
    session.Run(Ort::RunOptions{}, binding);
    CHECK(y == Floats{20, 6} && binding.GetOutputNames() == Texts{"y"});
    binding.ClearBoundOutputs();
    FAILS(ORT_INVALID_ARGUMENT, session.Run(Ort::RunOptions{}, binding));

    Ort::Allocator allocator(session, cpu());
    Shape shape{2, 2};
    auto allocated = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
    std::fill_n(allocated.GetTensorMutableData<float>(), 4, 1);
    binding.BindInput("x", allocated);
    binding.BindOutput("y", cpu());
    session.Run(Ort::RunOptions{}, binding);
    CHECK(floats(binding.GetOutputValues().at(0)) == Floats{2, 3, 2, 3});
    binding.ClearBoundInputs();
}

static void runs_end_early_or_on_another_thread(Ort::Env& env) {
    Ort::SessionOptions two;
    two.SetIntraOpNumThreads(2);
    auto session = open(env, "scale.onnx", two);
    Floats x{1, 2};
    Ort::Value input = over(x, {1, 2}), output{nullptr};
    Ort::RunOptions options;
    options.SetRunTag("tag").AddConfigEntry("note", "kept").SetTerminate();
    FAILS(ORT_FAIL, session.Run(options, X, &input, 1, Y, 1));
    CHECK(std::string(options.UnsetTerminate().GetRunTag()) == "tag");
    CHECK(std::string(options.GetConfigEntry("note")) == "kept" && options.GetConfigEntry("other") == nullptr);

    std::promise<bool> passed;
    auto callback = [](void* passed, OrtValue**, size_t count, OrtStatusPtr status) {
        bool is_ok = Ort::Status(status).IsOK() && count == 1;
        static_cast<std::promise<bool>*>(passed)->set_value(is_ok);
    };
    session.RunAsync(options, X, &input, 1, Y, &output, 1, callback, &passed);
    CHECK(passed.get_future().get() && floats(output) == Floats{2, 6});
}

static void strings(Ort::Env& env) {
    auto session = open(env, "strings.onnx");
    Shape shape{3};
    const char* texts[] = {"ab", "", "?"};
    auto words = Ort::Value::CreateTensor(Ort::AllocatorWithDefaultOptions{}, shape.data(), 1,
                                          ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING);
    words.FillStringTensor(texts, 3);
    std::copy_n("xyz", 3, words.GetResizedStringTensorElementBuffer(2, 3));
    auto twice = run(session, "words", words, "twice");
    CHECK(twice.GetStringTensorElement(2) == "xyzxyz");
    std::string all(twice.GetStringTensorDataLength(), 0);
    std::vector<size_t> offsets(3);
    twice.GetStringTensorContent(all.data(), all.size(), offsets.data(), 3);
    CHECK(all == "ababxyzxyz" && offsets == std::vector<size_t>{0, 4, 4});
    FAILS(ORT_INVALID_ARGUMENT, twice.GetStringTensorContent(all.data(), 3, offsets.data(), 3));
    FAILS(ORT_INVALID_ARGUMENT, words.FillStringTensor(texts, 2));
    FAILS(ORT_INVALID_ARGUMENT, words.FillStringTensorElement("a", 3));
}

static void sequences_and_maps(Ort::Env& env) {
    Ort::AllocatorWithDefaultOptions allocator;
    Floats first{1, 2}, second{3};
    std::vector<Ort::Value> tensors;
    tensors.push_back(over(first, {2}));
    tensors.push_back(over(second, {1}));
    auto session = open(env, "sequence.onnx");
    auto longer = run(session, "list", Ort::Value::CreateSequence(tensors), "longer");
    CHECK(longer.GetCount() == 3 && floats(longer.GetValue(2, allocator)) == Floats{1, 2, 3});

    session = open(env, "maps.onnx");
    auto declared = session.GetOutputTypeInfo(0);
    auto element = declared.GetSequenceTypeInfo().GetSequenceElementType();
    CHECK(element.GetMapTypeInfo().GetMapKeyType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
    Shape keys{20, 10};
    auto maps = run(session, "counts", Ort::Value::CreateMap(over(keys, {2}), over(first, {2})), "rows");
    auto map = maps.GetValue(0, allocator);
    CHECK(maps.GetCount() == 1 && map.GetTypeInfo().GetONNXType() == ONNX_TYPE_MAP && !map.IsTensor());
    CHECK(map.GetValue(0, allocator).GetTensorData<int64_t>()[1] == 2 && floats(map.GetValue(1, allocator)) == Floats{2, 1});
    FAILS(ORT_INVALID_ARGUMENT, map.GetValue(2, allocator));
}

static void wrong_input(Ort::Env& env) {
    FAILS(ORT_NO_SUCHFILE, open(env, "missing.onnx"));
    FAILS(ORT_INVALID_PROTOBUF, Ort::Session(env, "no model", 8, Ort::SessionOptions{}));
    FAILS(ORT_NOT_IMPLEMENTED, open(env, "unknown_operator.onnx"));
    auto session = open(env, "scale.onnx");
    Floats x{1, 2};
    Shape integers{1, 2};
    CHECK(has(FAILS(ORT_INVALID_ARGUMENT, run(session, "stranger", over(x, {1, 2}), "y")), "stranger"));
    CHECK(has(FAILS(ORT_INVALID_ARGUMENT, run(session, "x", over(x, {1, 2}), "stranger")), "stranger"));
    FAILS(ORT_INVALID_ARGUMENT, run(session, "x", over(x, {2}), "y"));
    FAILS(ORT_INVALID_ARGUMENT, run(session, "x", over(integers, {1, 2}), "y"));
    FAILS(ORT_INVALID_ARGUMENT, run(session, "x", Ort::Value{nullptr}, "y"));
    FAILS(ORT_INVALID_ARGUMENT, over(x, {3, 2}));
    FAILS(ORT_INVALID_ARGUMENT, over(x, {-1, 2}));
    CHECK(floats(run(session, "x", over(x, {1, 2}), "y")) == Floats{2, 6});
}

// ONNX Runtime does these things itself, or crashes on them.
static void only_on_frit(Ort::Env& env, const Texts& log) {
    const OrtApi& api = Ort::GetApi();
    size_t count;
    CHECK(has(FAILS(ORT_INVALID_ARGUMENT, Ort::ThrowOnError(api.SessionGetInputCount(nullptr, &count))), "null"));
    FAILS(ORT_INVALID_ARGUMENT, Ort::ThrowOnError(api.CreateSessionOptions(nullptr)));
    CHECK(has(FAILS(ORT_NOT_IMPLEMENTED, Ort::CustomOpDomain("mine")), "CreateCustomOpDomain"));
    CHECK(OrtGetApiBase()->GetApi(1000) == nullptr && api.GetTrainingApi(ORT_API_VERSION) == nullptr);
    CHECK(has(log.back(), "GetTrainingApi"));
    api.ReleaseValue(nullptr);
    Shape huge{1LL << 40, 1LL << 40};
    FAILS(ORT_INVALID_ARGUMENT, Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions{}, huge.data(), 2));

    Ort::MemoryInfo foreign("WebGPU_Buf", OrtDeviceAllocator, 0, OrtMemTypeDefault);
    FAILS(ORT_NOT_IMPLEMENTED, Ort::Value::CreateTensor<int64_t>(foreign, huge.data(), 1, nullptr, 0));

    Ort::SessionOptions options;
    OrtCUDAProviderOptions cuda;
    cuda.device_id = 999;
    FAILS(ORT_EP_FAIL, options.AppendExecutionProvider_CUDA(cuda));
    FAILS(ORT_NOT_IMPLEMENTED, options.AppendExecutionProvider("QNN"));
    options.SetExecutionMode(ORT_PARALLEL);
    size_t before = log.size();
    auto first = open(env, "scale.onnx", options), second = open(env, "scale.onnx", options);
    CHECK(log.size() == before + 1 && has(log.back(), "ORT_PARALLEL"));
}

static void minilm(Ort::Env& env, Shape ids) {
    auto session = open(env, "minilm.onnx");
    Shape shape{1, int64_t(ids.size())}, ones(ids.size(), 1), zeros(ids.size(), 0);
    const char *names[] = {"input_ids", "attention_mask", "token_type_ids"}, *output = "last_hidden_state";
    Ort::Value inputs[] = {over(ids, shape), over(ones, shape), over(zeros, shape)};
    for (float value : floats(session.Run(Ort::RunOptions{}, names, inputs, 3, &output, 1)[0])) std::printf("%.9g\n", value);
    ids[0] = 1000000;
    FAILS(ORT_INVALID_ARGUMENT, session.Run(Ort::RunOptions{}, names, inputs, 3, &output, 1));
}

int main(int count, char** words) {
    models = std::string(words[1]) + "/";
    is_frit = has(Ort::GetBuildInfoString(), "Frit");
    Texts log;
    auto keep = [](void* log, OrtLoggingLevel, const char*, const char*, const char*, const char* message) {
        static_cast<Texts*>(log)->push_back(message);
    };
    Ort::Env env(ORT_LOGGING_LEVEL_WARNING, "client", keep, &log);
    env.DisableTelemetryEvents();
    for (auto test : {runs_end_early_or_on_another_thread, declarations, threads_share_a_session_whose_bytes_are_freed,
                      options, outputs_in_the_callers_memory, strings, sequences_and_maps, wrong_input}) {
        test(env);
    }
    if (is_frit) only_on_frit(env, log);
    Shape ids;
    std::transform(words + 2, words + count, std::back_inserter(ids), std::atoi);
    if (!ids.empty()) minilm(env, ids);
}
