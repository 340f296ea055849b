# Finds nvcc, and turns .cu files into images that the library embeds. CMake's own CUDA support is not used, because
# nothing here links the CUDA runtime.
set(THINMAT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for whenever nvcc is found")
set(THINMAT_PREBUILT_IMAGES "" CACHE PATH "The images folder of another build of these very sources, to reuse")

set(cuda_version 0)
if(THINMAT_CUDA)
  find_program(THINMAT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin PATHS /usr/local/cuda)
  if(THINMAT_NVCC)
    execute_process(COMMAND ${THINMAT_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
    string(REGEX MATCH "release ([0-9]+)\\.([0-9]+)" nvcc_release "${nvcc_banner}")
    if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_LESS 12.8)
      message(FATAL_ERROR "${THINMAT_NVCC} is older than CUDA 12.8. Set THINMAT_NVCC, or THINMAT_CUDA=OFF.")
    endif()
    math(EXPR cuda_version "1000 * ${CMAKE_MATCH_1} + 10 * ${CMAKE_MATCH_2}")
    # The kernels are tuned with 13.0. Other compilers allocate registers differently, which is no reason to fail.
    string(COMPARE NOTEQUAL "${nvcc_release}" "release 13.0" is_untuned)
    option(THINMAT_ALLOW_SLOW_KERNELS "Only warn about register spills and serialised wgmmas" ${is_untuned})
  elseif(THINMAT_CUDA STREQUAL AUTO)
    message(WARNING "No nvcc was found, so this build is for the CPU only.")
  else()
    message(FATAL_ERROR "No nvcc was found. Set THINMAT_NVCC to its path.")
  endif()
endif()

# Sets `result` to C files that define `list_name`, a null-terminated array of the images of the .cu files given.
# A file's name says where it runs: sm90_* on Hopper alone, and sm80_* on Ampere and everything later.
function(thinmat_embed_cuda result list_name)
  set(folder ${PROJECT_BINARY_DIR}/images)
  file(MAKE_DIRECTORY ${folder})
  set(flags -std=c++17 -O3 -Xfatbin=-compress-all -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
  if(THINMAT_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  set(sources ${folder}/${list_name}.c)
  if(NOT cuda_version)
    set(ARGN "")
  endif()
  foreach(source IN LISTS ARGN)
    file(RELATIVE_PATH symbol ${PROJECT_SOURCE_DIR} ${source})
    string(MAKE_C_IDENTIFIER ${symbol} symbol)
    if(source MATCHES "/sm90_[^/]*$")
      set(target TARGET_SM90)
      set(architectures -gencode=arch=compute_90a,code=sm_90a)
    else()
      set(target TARGET_SM80)
      set(architectures -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=sm_90
                        -gencode=arch=compute_80,code=compute_80)
    endif()
    set(output ${THINMAT_PREBUILT_IMAGES}/${symbol}.c)
    if(NOT THINMAT_PREBUILT_IMAGES OR NOT EXISTS ${output})
      set(output ${folder}/${symbol}.c)
      add_custom_command(
        OUTPUT ${output}
        COMMAND ${CMAKE_COMMAND} -DNVCC=${THINMAT_NVCC} "-DFLAGS=${flags};${architectures}" -DSOURCE=${source}
                -DTARGET=${target} -DSYMBOL=${symbol} -DOUTPUT=${output}
                -DSTRICT=$<NOT:$<BOOL:${THINMAT_ALLOW_SLOW_KERNELS}>> -P ${PROJECT_SOURCE_DIR}/cmake/embed_image.cmake
        DEPENDS ${source} ${PROJECT_SOURCE_DIR}/cmake/embed_image.cmake
        DEPFILE ${output}.d
        COMMENT "Compiling ${symbol} with nvcc"
        VERBATIM)
    endif()
    list(APPEND sources ${output})
    string(APPEND declarations "extern const cuda_image ${symbol};\n")
    string(APPEND addresses "&${symbol}, ")
  endforeach()
  file(CONFIGURE OUTPUT ${folder}/${list_name}.c CONTENT
       "#include \"cuda/host/images.h\"\n${declarations}const cuda_image *const ${list_name}[] = {${addresses}0};\n")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()
