//! `OrtApi`: which function serves each entry. The compiler sees to it that every entry is here, once.

use std::ffi::c_int;
use std::sync::LazyLock;

use ort_sys::{OrtApi, OrtSessionOptions, OrtStatusPtr};

use crate::ffi::{create, release};
use crate::session::Ports;
use crate::slot::{Call, Get, Name, Refuse};
use crate::{
    allocator, binding, collections, env, memory_info, metadata, options, providers, run, session, status, strings,
    tensor, type_info, value,
};

/// An entry with this name. `call` passes every argument to a function, and `get` writes its result to the last.
macro_rules! entry {
    ($name:expr, $how:ident($($function:expr)?)) => {{
        struct Entry;
        impl Name for Entry {
            const NAME: &str = $name;
        }
        entry!(@$how $($function)?)
    }};
    (@call $function:expr) => { Call::<Entry, _, _>::call($function) };
    (@get $function:expr) => { Get::<Entry, _, _>::get($function) };
    (@refuse) => { Refuse::<Entry>::refuse() };
}

macro_rules! api {
    ($($name:ident: $how:ident($function:expr),)* ..refuse($($missing:ident)*)) => {
        OrtApi {
            $($name: entry!(stringify!($name), $how($function)),)*
            $($missing: entry!(stringify!($missing), refuse()),)*
        }
    };
}

#[repr(C)]
struct Table {
    known: OrtApi,
    /// `ort-sys` describes the interface up to version 31. This is more room than any one release has added.
    newer: [unsafe extern "system" fn() -> OrtStatusPtr; 128],
}

pub fn get() -> *const OrtApi {
    static TABLE: LazyLock<Table> = LazyLock::new(|| Table {
        known: known(),
        newer: [entry!("the functions that ONNX Runtime 1.32 added", refuse()); _],
    });
    std::ptr::from_ref(&*TABLE).cast()
}

type Append = unsafe extern "system" fn(*mut OrtSessionOptions, c_int) -> OrtStatusPtr;

/// The functions that are exported beside the table.
pub struct Exported {
    pub append_cpu: Append,
    pub append_cuda: Append,
}

pub fn exported() -> Exported {
    Exported {
        append_cpu: entry!("OrtSessionOptionsAppendExecutionProvider_CPU", call(providers::append_cpu)),
        append_cuda: entry!("OrtSessionOptionsAppendExecutionProvider_CUDA", call(providers::append_cuda_device)),
    }
}

fn known() -> OrtApi {
    api! {
        // Statuses
        CreateStatus: call(status::create),
        GetErrorCode: call(status::code),
        GetErrorMessage: call(status::message),
        ReleaseStatus: call(release::<status::Status>),

        // The environment
        CreateEnv: get(env::create),
        CreateEnvWithCustomLogger: get(env::create_with_logger),
        CreateEnvWithGlobalThreadPools: get(env::create_with_threads),
        CreateEnvWithCustomLoggerAndGlobalThreadPools: get(env::create_with_logger_and_threads),
        UpdateEnvWithCustomLogLevel: call(env::set_log_level),
        EnableTelemetryEvents: call(env::set_telemetry),
        DisableTelemetryEvents: call(env::set_telemetry),
        SetLanguageProjection: call(env::set_language),
        GetBuildInfoString: call(env::build_info),
        ReleaseEnv: call(release::<env::Env>),
        CreateThreadingOptions: get(create::<env::ThreadingOptions>),
        SetGlobalIntraOpNumThreads: call(env::set_intra_op_threads),
        SetGlobalInterOpNumThreads: call(env::set_inter_op_threads),
        SetGlobalSpinControl: call(env::set_spin_control),
        SetGlobalDenormalAsZero: call(env::set_denormal_as_zero),
        SetGlobalIntraOpThreadAffinity: call(env::set_affinity),
        ReleaseThreadingOptions: call(release::<env::ThreadingOptions>),

        // Session options
        CreateSessionOptions: get(create::<options::SessionOptions>),
        CloneSessionOptions: get(options::copy),
        SetIntraOpNumThreads: call(options::set_intra_op_threads),
        SetInterOpNumThreads: call(options::ignore_number),
        DisablePerSessionThreads: call(options::share_threads),
        SetSessionGraphOptimizationLevel: call(options::set_optimization_level),
        SetSessionExecutionMode: call(options::set_execution_mode),
        GetSessionExecutionMode: get(options::execution_mode),
        SetDeterministicCompute: call(options::set_deterministic),
        SetOptimizedModelFilePath: call(options::set_optimized_model_path),
        EnableProfiling: call(options::enable_profiling),
        DisableProfiling: call(options::disable_profiling),
        EnableMemPattern: call(options::set_memory_pattern::<true>),
        DisableMemPattern: call(options::set_memory_pattern::<false>),
        GetMemPatternEnabled: get(options::has_memory_pattern),
        EnableCpuMemArena: call(options::set_arena),
        DisableCpuMemArena: call(options::set_arena),
        SetSessionLogId: call(options::set_log_id),
        SetSessionLogVerbosityLevel: call(options::ignore_number),
        SetSessionLogSeverityLevel: call(options::set_log_level),
        SetUserLoggingFunction: call(options::set_logger),
        AddFreeDimensionOverride: call(options::fix_denoted_axis),
        AddFreeDimensionOverrideByName: call(options::fix_axis),
        AddInitializer: call(options::add_initializer),
        AddExternalInitializers: call(options::add_initializers),
        AddExternalInitializersFromMemory: call(options::add_external_files),
        AddSessionConfigEntry: call(options::add_entry),
        HasSessionConfigEntry: get(options::has_entry),
        GetSessionConfigEntry: call(options::entry),
        ReleaseSessionOptions: call(release::<options::SessionOptions>),

        // Execution providers
        GetAvailableProviders: get(providers::available),
        ReleaseAvailableProviders: call(providers::release_available),
        SessionOptionsAppendExecutionProvider: call(providers::append_by_name),
        SessionOptionsAppendExecutionProvider_CUDA: call(providers::append_cuda_struct),
        SessionOptionsAppendExecutionProvider_CUDA_V2: call(providers::append_cuda),
        CreateCUDAProviderOptions: get(create::<providers::CudaOptions>),
        UpdateCUDAProviderOptions: call(providers::update_cuda),
        UpdateCUDAProviderOptionsWithValue: call(providers::update_cuda_pointer),
        GetCUDAProviderOptionsAsString: get(providers::describe_cuda),
        ReleaseCUDAProviderOptions: call(release::<providers::CudaOptions>),

        // Sessions
        CreateSession: get(session::open),
        CreateSessionFromArray: get(session::read),
        CreateSessionWithPrepackedWeightsContainer: get(session::open_sharing),
        CreateSessionFromArrayWithPrepackedWeightsContainer: get(session::read_sharing),
        SessionGetInputCount: get(session::Inputs::count),
        SessionGetInputName: get(session::Inputs::name),
        SessionGetInputTypeInfo: get(session::Inputs::info),
        SessionGetOutputCount: get(session::Outputs::count),
        SessionGetOutputName: get(session::Outputs::name),
        SessionGetOutputTypeInfo: get(session::Outputs::info),
        SessionGetOverridableInitializerCount: get(session::Initializers::count),
        SessionGetOverridableInitializerName: get(session::Initializers::name),
        SessionGetOverridableInitializerTypeInfo: get(session::Initializers::info),
        SessionGetMemoryInfoForInputs: call(session::Inputs::memory),
        SessionGetMemoryInfoForOutputs: call(session::Outputs::memory),
        SessionEndProfiling: get(session::end_profiling),
        SessionGetProfilingStartTimeNs: get(session::profiling_start),
        ReleaseSession: call(release::<session::Session>),
        CreatePrepackedWeightsContainer: get(create::<session::PrepackedWeights>),
        ReleasePrepackedWeightsContainer: call(release::<session::PrepackedWeights>),

        // Metadata
        SessionGetModelMetadata: get(metadata::of),
        ModelMetadataGetProducerName: get(metadata::producer),
        ModelMetadataGetGraphName: get(metadata::graph_name),
        ModelMetadataGetGraphDescription: get(metadata::graph_description),
        ModelMetadataGetDomain: get(metadata::domain),
        ModelMetadataGetDescription: get(metadata::description),
        ModelMetadataGetVersion: get(metadata::version),
        ModelMetadataLookupCustomMetadataMap: get(metadata::property),
        ModelMetadataGetCustomMetadataMapKeys: get(metadata::keys),
        ReleaseModelMetadata: call(release::<frit::Metadata>),

        // Runs
        Run: call(run::run),
        RunAsync: call(run::run_async),
        CreateRunOptions: get(create::<run::RunOptions>),
        RunOptionsSetTerminate: call(run::set_terminate::<true>),
        RunOptionsUnsetTerminate: call(run::set_terminate::<false>),
        AddRunConfigEntry: call(run::add_entry),
        GetRunConfigEntry: call(run::entry),
        RunOptionsSetRunLogSeverityLevel: call(run::set_log_level),
        RunOptionsGetRunLogSeverityLevel: get(run::log_level),
        RunOptionsSetRunLogVerbosityLevel: call(run::set_log_verbosity),
        RunOptionsGetRunLogVerbosityLevel: get(run::log_verbosity),
        RunOptionsSetRunTag: call(run::set_tag),
        RunOptionsGetRunTag: get(run::tag),
        ReleaseRunOptions: call(release::<run::RunOptions>),

        // Bindings
        CreateIoBinding: get(binding::create),
        BindInput: call(binding::bind_input),
        BindOutput: call(binding::bind_output),
        BindOutputToDevice: call(binding::bind_output_to_device),
        ClearBoundInputs: call(binding::clear_inputs),
        ClearBoundOutputs: call(binding::clear_outputs),
        SynchronizeBoundInputs: call(binding::synchronize),
        SynchronizeBoundOutputs: call(binding::synchronize),
        RunWithBinding: call(binding::run),
        GetBoundOutputNames: get(binding::output_names),
        GetBoundOutputValues: get(binding::output_values),
        ReleaseIoBinding: call(release::<binding::Binding>),

        // Values
        IsTensor: get(value::is_tensor),
        IsSparseTensor: get(value::is_sparse),
        HasValue: get(value::has_value),
        GetValueType: get(value::kind),
        GetTypeInfo: get(value::info),
        GetTensorTypeAndShape: get(value::tensor_info),
        ReleaseValue: call(release::<value::Value>),
        CreateTensorAsOrtValue: get(tensor::create),
        CreateTensorWithDataAsOrtValue: get(tensor::create_over),
        CreateTensorWithDataAndDeleterAsOrtValue: get(tensor::create_owning),
        GetTensorMutableData: get(tensor::data),
        GetTensorData: get(tensor::data),
        GetTensorSizeInBytes: get(tensor::size_in_bytes),
        GetTensorMemoryInfo: get(tensor::memory_info),
        GetTensorElementTypeAndShapeDataReference: get(tensor::outline),
        TensorAt: get(tensor::element_at),
        FillStringTensor: call(strings::fill),
        FillStringTensorElement: call(strings::fill_element),
        GetResizedStringTensorElementBuffer: get(strings::resize_element),
        GetStringTensorDataLength: get(strings::total_length),
        GetStringTensorContent: call(strings::read),
        GetStringTensorElementLength: get(strings::element_length),
        GetStringTensorElement: call(strings::read_element),
        CreateValue: get(collections::create),
        GetValueCount: get(collections::count),
        GetValue: get(collections::part),

        // Types
        GetOnnxTypeFromTypeInfo: get(type_info::kind),
        GetDenotationFromTypeInfo: get(type_info::denotation),
        CastTypeInfoToTensorInfo: get(type_info::as_tensor),
        CastTypeInfoToSequenceTypeInfo: get(type_info::as_sequence),
        CastTypeInfoToMapTypeInfo: get(type_info::as_map),
        CastTypeInfoToOptionalTypeInfo: get(type_info::as_optional),
        GetSequenceElementType: get(type_info::sequence_element),
        GetOptionalContainedTypeInfo: get(type_info::optional_content),
        GetMapKeyType: get(type_info::map_key),
        GetMapValueType: get(type_info::map_value),
        CreateTensorTypeAndShapeInfo: get(create::<type_info::TensorInfo>),
        GetTensorElementType: get(type_info::element),
        SetTensorElementType: call(type_info::set_element),
        TensorTypeAndShape_HasShape: call(type_info::has_shape),
        GetDimensionsCount: get(type_info::rank),
        GetDimensions: call(type_info::lengths),
        SetDimensions: call(type_info::set_lengths),
        GetSymbolicDimensions: call(type_info::names),
        SetSymbolicDimensions: call(type_info::set_names),
        GetTensorShapeElementCount: get(type_info::element_count),
        ReleaseTypeInfo: call(release::<type_info::TypeInfo>),
        ReleaseTensorTypeAndShapeInfo: call(release::<type_info::TensorInfo>),
        ReleaseSequenceTypeInfo: call(release::<type_info::SequenceInfo>),
        ReleaseMapTypeInfo: call(release::<type_info::MapInfo>),

        // Memory
        CreateMemoryInfo: get(memory_info::create),
        CreateCpuMemoryInfo: get(memory_info::create_cpu),
        CompareMemoryInfo: get(memory_info::compare),
        MemoryInfoGetName: get(memory_info::name),
        MemoryInfoGetId: get(memory_info::id),
        MemoryInfoGetMemType: get(memory_info::memory_type),
        MemoryInfoGetType: get(memory_info::allocator_type),
        MemoryInfoGetDeviceType: call(memory_info::device_type),
        MemoryInfoGetDeviceMemType: call(memory_info::device_memory_type),
        MemoryInfoGetVendorId: call(memory_info::vendor),
        ReleaseMemoryInfo: call(release::<memory_info::MemoryInfo>),
        GetAllocatorWithDefaultOptions: get(allocator::default),
        CreateAllocator: get(allocator::create),
        AllocatorAlloc: get(allocator::allocate),
        AllocatorFree: call(allocator::free),
        AllocatorGetInfo: get(allocator::info),
        ReleaseAllocator: call(allocator::release),
        CreateArenaCfg: get(allocator::create_arena_config),
        CreateArenaCfgV2: get(allocator::create_arena_config_by_keys),
        CreateAndRegisterAllocator: call(allocator::share_arena),
        ReleaseArenaCfg: call(release::<allocator::ArenaConfig>),

        ..refuse(
            CreateCustomOpDomain CustomOpDomain_Add AddCustomOpDomain RegisterCustomOpsLibrary CreateOpaqueValue
            GetOpaqueValue KernelInfoGetAttribute_float KernelInfoGetAttribute_int64 KernelInfoGetAttribute_string
            KernelContext_GetInputCount KernelContext_GetOutputCount KernelContext_GetInput KernelContext_GetOutput
            ReleaseCustomOpDomain SessionOptionsAppendExecutionProvider_ROCM
            SessionOptionsAppendExecutionProvider_OpenVINO SessionOptionsAppendExecutionProvider_TensorRT
            SetCurrentGpuDeviceId GetCurrentGpuDeviceId KernelInfoGetAttributeArray_float
            KernelInfoGetAttributeArray_int64 SessionOptionsAppendExecutionProvider_TensorRT_V2
            CreateTensorRTProviderOptions UpdateTensorRTProviderOptions GetTensorRTProviderOptionsAsString
            ReleaseTensorRTProviderOptions EnableOrtCustomOps RegisterAllocator UnregisterAllocator
            CreateSparseTensorAsOrtValue FillSparseTensorCoo FillSparseTensorCsr FillSparseTensorBlockSparse
            CreateSparseTensorWithValuesAsOrtValue UseCooIndices UseCsrIndices UseBlockSparseIndices
            GetSparseTensorFormat GetSparseTensorValuesTypeAndShape GetSparseTensorValues
            GetSparseTensorIndicesTypeShape GetSparseTensorIndices KernelContext_GetGPUComputeStream
            GetExecutionProviderApi SessionOptionsSetCustomCreateThreadFn SessionOptionsSetCustomThreadCreationOptions
            SessionOptionsSetCustomJoinThreadFn SetGlobalCustomCreateThreadFn SetGlobalCustomThreadCreationOptions
            SetGlobalCustomJoinThreadFn SessionOptionsAppendExecutionProvider_MIGraphX CreateOpAttr ReleaseOpAttr
            CreateOp InvokeOp ReleaseOp CopyKernelInfo ReleaseKernelInfo GetTrainingApi
            SessionOptionsAppendExecutionProvider_CANN CreateCANNProviderOptions UpdateCANNProviderOptions
            GetCANNProviderOptionsAsString ReleaseCANNProviderOptions RegisterCustomOpsLibrary_V2
            RegisterCustomOpsUsingFunction KernelInfo_GetInputCount KernelInfo_GetOutputCount KernelInfo_GetInputName
            KernelInfo_GetOutputName KernelInfo_GetInputTypeInfo KernelInfo_GetOutputTypeInfo
            KernelInfoGetAttribute_tensor SessionOptionsAppendExecutionProvider_Dnnl CreateDnnlProviderOptions
            UpdateDnnlProviderOptions GetDnnlProviderOptionsAsString ReleaseDnnlProviderOptions KernelInfo_GetNodeName
            KernelInfo_GetLogger KernelContext_GetLogger Logger_LogMessage Logger_GetLoggingSeverityLevel
            KernelInfoGetConstantInput_tensor KernelContext_GetAllocator CreateROCMProviderOptions
            UpdateROCMProviderOptions GetROCMProviderOptionsAsString ReleaseROCMProviderOptions
            CreateAndRegisterAllocatorV2 UpdateTensorRTProviderOptionsWithValue GetTensorRTProviderOptionsByName
            GetCUDAProviderOptionsByName KernelContext_GetResource ShapeInferContext_GetInputCount
            ShapeInferContext_GetInputTypeShape ShapeInferContext_GetAttribute ShapeInferContext_SetOutputTypeShape
            ReadOpAttr KernelContext_ParallelFor SessionOptionsAppendExecutionProvider_OpenVINO_V2
            SessionOptionsAppendExecutionProvider_VitisAI KernelContext_GetScratchBuffer KernelInfoGetAllocator
            CreateLoraAdapter CreateLoraAdapterFromArray ReleaseLoraAdapter RunOptionsAddActiveLoraAdapter
            SetEpDynamicOptions ReleaseValueInfo ReleaseNode ReleaseGraph ReleaseModel GetValueInfoName
            GetValueInfoTypeInfo GetModelEditorApi SessionOptionsSetLoadCancellationFlag GetCompileApi
            CreateKeyValuePairs AddKeyValuePair GetKeyValue GetKeyValuePairs RemoveKeyValuePair ReleaseKeyValuePairs
            RegisterExecutionProviderLibrary UnregisterExecutionProviderLibrary GetEpDevices
            SessionOptionsAppendExecutionProvider_V2 SessionOptionsSetEpSelectionPolicy
            SessionOptionsSetEpSelectionPolicyDelegate HardwareDevice_Type HardwareDevice_VendorId HardwareDevice_Vendor
            HardwareDevice_DeviceId HardwareDevice_Metadata EpDevice_EpName EpDevice_EpVendor EpDevice_EpMetadata
            EpDevice_EpOptions EpDevice_Device GetEpApi AllocatorGetStats CreateMemoryInfo_V2 ValueInfo_GetValueProducer
            ValueInfo_GetValueNumConsumers ValueInfo_GetValueConsumers ValueInfo_GetInitializerValue
            ValueInfo_GetExternalInitializerInfo ValueInfo_IsRequiredGraphInput ValueInfo_IsOptionalGraphInput
            ValueInfo_IsGraphOutput ValueInfo_IsConstantInitializer ValueInfo_IsFromOuterScope Graph_GetName
            Graph_GetModelPath Graph_GetOnnxIRVersion Graph_GetNumOperatorSets Graph_GetOperatorSets Graph_GetNumInputs
            Graph_GetInputs Graph_GetNumOutputs Graph_GetOutputs Graph_GetNumInitializers Graph_GetInitializers
            Graph_GetNumNodes Graph_GetNodes Graph_GetParentNode Graph_GetGraphView Node_GetId Node_GetName
            Node_GetOperatorType Node_GetDomain Node_GetSinceVersion Node_GetNumInputs Node_GetInputs Node_GetNumOutputs
            Node_GetOutputs Node_GetNumImplicitInputs Node_GetImplicitInputs Node_GetNumAttributes Node_GetAttributes
            Node_GetAttributeByName OpAttr_GetTensorAttributeAsOrtValue OpAttr_GetType OpAttr_GetName
            Node_GetNumSubgraphs Node_GetSubgraphs Node_GetGraph Node_GetEpName ReleaseExternalInitializerInfo
            ExternalInitializerInfo_GetFilePath ExternalInitializerInfo_GetFileOffset
            ExternalInitializerInfo_GetByteSize EpDevice_MemoryInfo CreateSharedAllocator GetSharedAllocator
            ReleaseSharedAllocator GetSessionOptionsConfigEntries SessionGetEpDeviceForInputs
            CreateSyncStreamForEpDevice SyncStream_GetHandle ReleaseSyncStream CopyTensors Graph_GetModelMetadata
            GetModelCompatibilityForEpDevices CreateExternalInitializerInfo KernelInfo_GetConfigEntries
            KernelInfo_GetOperatorDomain KernelInfo_GetOperatorType KernelInfo_GetOperatorSinceVersion GetInteropApi
            SessionGetEpDeviceForOutputs GetNumHardwareDevices GetHardwareDevices
            GetHardwareDeviceEpIncompatibilityDetails DeviceEpIncompatibilityDetails_GetReasonsBitmask
            DeviceEpIncompatibilityDetails_GetNotes DeviceEpIncompatibilityDetails_GetErrorCode
            ReleaseDeviceEpIncompatibilityDetails GetCompatibilityInfoFromModel GetCompatibilityInfoFromModelBytes
            CreateEnvWithOptions Session_GetEpGraphAssignmentInfo EpAssignedSubgraph_GetEpName
            EpAssignedSubgraph_GetNodes EpAssignedNode_GetName EpAssignedNode_GetDomain EpAssignedNode_GetOperatorType
            RunOptionsSetSyncStream RunOptionsEnableProfiling RunOptionsDisableProfiling
            KernelInfoGetAttributeArray_string SetPerSessionThreadPoolCallbacks SessionReleaseCapturedGraph
            GetExperimentalFunction KernelContext_GetSyncStream SessionOptionsSetWeightlessSourceModelBuffer
            KernelContext_GetPreallocatedOutput SessionOptionsSetEpContextDataReadFunc GetModelPackageApi
        )
    }
}
